"""A folder in transformers' layout, presented as the GGUF file that llama.cpp's converter would write."""
