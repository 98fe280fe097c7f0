"""Tools for looking inside a model, and for changing it."""

from lamina.models.adapters import ControlVector, LoRA
from lamina.research.activations import Trace, run
from lamina.research.importance import ImportanceMatrix, importance_matrix
from lamina.research.lens import Lens, logit_lens
from lamina.research.merge import merge_lora
from lamina.research.names import activation_names
from lamina.research.patterns import with_patterns
from lamina.research.steering import control_vector

__all__ = [
    "ControlVector",
    "ImportanceMatrix",
    "Lens",
    "LoRA",
    "Trace",
    "activation_names",
    "control_vector",
    "importance_matrix",
    "logit_lens",
    "merge_lora",
    "run",
    "with_patterns",
]
