"""CPU kernels written in Python: llvmlite compiles them, and XLA calls them through its FFI."""
