"""The type in which each metadata value is stored. llama.cpp refuses a key of any type but its own."""

from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType, Keys

from lamina.errors import LaminaError

_OF_DTYPE = {np.dtype(dtype): type for type, dtype in gguf.GGUFReader.gguf_scalar_to_np.items()}
_NUMBERS = {
    Keys.General.SAMPLING_TOP_K: np.int32,
    Keys.General.SAMPLING_MIROSTAT: np.int32,
    Keys.General.SAMPLING_PENALTY_LAST_N: np.int32,
    Keys.General.SAMPLING_TEMP: np.float32,
    Keys.General.SAMPLING_TOP_P: np.float32,
    Keys.General.SAMPLING_MIN_P: np.float32,
    Keys.General.SAMPLING_PENALTY_REPEAT: np.float32,
    Keys.Tokenizer.SCORES: np.float32,
    Keys.Tokenizer.PRECOMPILED_CHARSMAP: np.uint8,
}


def typed(key: str, value: Any) -> tuple[Any, GGUFValueType, GGUFValueType | None]:
    """The value in plain Python, its type, and the type of its items if it is a list."""
    if isinstance(value, str):
        return value, GGUFValueType.STRING, None
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return value, GGUFValueType.ARRAY, GGUFValueType.STRING
    is_flat = not isinstance(value, list | tuple) or all(np.isscalar(item) for item in value)
    numbers = np.asarray(value if is_flat else None)
    if numbers.dtype not in _OF_DTYPE or numbers.ndim > 1:
        raise LaminaError(f"GGUF cannot store {key} = {value!r:.60}")
    if not isinstance(value, np.ndarray | np.generic):
        numbers = numbers.astype(_NUMBERS.get(key) or _usual_dtype(numbers))
    type = _OF_DTYPE[numbers.dtype]
    return (numbers.tolist(), GGUFValueType.ARRAY, type) if numbers.ndim else (numbers.item(), type, None)


def _usual_dtype(numbers: np.ndarray) -> np.dtype:
    """Counts and ids are unsigned, and lists of them signed."""
    if numbers.dtype.kind in "bf":
        return np.dtype(np.bool_ if numbers.dtype.kind == "b" else np.float32)
    choices = ("int32", "int64") if numbers.ndim else ("uint32", "int32", "uint64")
    fitting = (dtype for dtype in map(np.dtype, choices) if (numbers.astype(dtype) == numbers).all())
    return next(fitting, numbers.dtype)
