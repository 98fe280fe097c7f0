"""The files of LoRA adapters and control vectors, as NumPy arrays."""
