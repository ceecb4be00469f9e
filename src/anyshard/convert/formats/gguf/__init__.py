"""llama.cpp's GGUF files, each of which holds a config, a tokenizer and weights."""
