"""Array operations for quantized language models. Arrays go in and come out; no model or file is known here.

Each op has a reference in plain JAX and tuned forms that `Backend` chooses between. All can be jitted,
vmapped and differentiated. Where an op takes `live`, only that many rows of its result are defined.
"""

from lamina_ops.attention.api import causal_attention, paged_attention
from lamina_ops.attention.pages import PAGE_SIZE, KeyValuePages, Placement
from lamina_ops.backend import Backend, implementations
from lamina_ops.matmul.api import matmul, matmuls
from lamina_ops.quant.formats import FORMATS
from lamina_ops.quant.matrix import QuantizedMatrix
from lamina_ops.rowwise.api import cutoff, rms_norm, rotate, softmax_summary, swiglu

__all__ = [
    "FORMATS",
    "PAGE_SIZE",
    "Backend",
    "KeyValuePages",
    "Placement",
    "QuantizedMatrix",
    "causal_attention",
    "cutoff",
    "implementations",
    "matmul",
    "matmuls",
    "paged_attention",
    "rms_norm",
    "rotate",
    "softmax_summary",
    "swiglu",
]
