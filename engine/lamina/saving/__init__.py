"""State and weights on disk, in a form that no back end affects."""

from lamina.saving.fingerprints import fingerprint
from lamina.saving.state import read, write
from lamina.saving.weights import save_weights

__all__ = ["fingerprint", "read", "save_weights", "write"]
