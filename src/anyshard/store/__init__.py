"""Where models lie: their sources, converted folders and the conversion cache."""
