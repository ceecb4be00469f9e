"""Models, split over ranks and optionally quantized. This file imports nothing, as transformers takes seconds."""
