"""GGUF files, safetensors folders and hub repos, each opened as GGUF's keys and tensors. Imports no JAX."""

from lamina.loading.checkpoint import Checkpoint
from lamina.loading.finite import non_finite_tensors
from lamina.loading.source import open_checkpoint
from lamina.loading.tensor import Tensor

__all__ = ["Checkpoint", "Tensor", "non_finite_tensors", "open_checkpoint"]
