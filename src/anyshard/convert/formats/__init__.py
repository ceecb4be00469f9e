"""A model's files: finding them, reading weights from them, and writing them."""
