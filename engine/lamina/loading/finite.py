"""The search for NaN and infinity in a model's weights."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from lamina.loading.checkpoint import Checkpoint
from lamina.loading.tensor import Tensor

_INTEGER_TYPES = {GGMLQuantizationType[name] for name in ("I8", "I16", "I32", "I64")}


def non_finite_tensors(checkpoint: Checkpoint) -> list[str]:
    """The names of the tensors that hold NaN or infinity. Reads a few megabytes at a time."""
    try:
        return [name for name, tensor in checkpoint.tensors.items() if not _is_finite(tensor)]
    except NotImplementedError as error:
        raise checkpoint.error(f"cannot check its tensors: {error}") from None


def _is_finite(tensor: Tensor) -> bool:
    if tensor.type in _INTEGER_TYPES:
        return True
    with np.errstate(all="ignore"):
        return all(np.isfinite(_values(tensor, rows)).all() for rows in tensor.chunks())


def _values(tensor: Tensor, rows: range) -> np.ndarray:
    blocks = tensor.read_rows(rows)
    if tensor.type == GGMLQuantizationType.F64:
        return blocks.view(np.float64)
    return gguf.dequantize(blocks, tensor.type)
