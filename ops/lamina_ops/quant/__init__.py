"""GGUF's block types as one kind of matrix."""
