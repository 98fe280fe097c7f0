"""The folders that `lamina.saving` writes, as far as they can be read without JAX."""
