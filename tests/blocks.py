"""Seeded GGUF blocks of every type, with any codes and moderate scales."""

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
TYPES = [Type.F32, Type.F16, *gguf.quants._type_traits]


def random_blocks(type, rows, columns, seed=0, fill=None):
    """uint8[rows, bytes]. With `fill`, most bytes have that value, which makes the codes extreme."""
    rng = np.random.default_rng(seed)
    block, size = gguf.GGML_QUANT_SIZES[type]
    if block == 1:
        return gguf.quantize(rng.standard_normal((rows, columns), np.float32), type).view(np.uint8)
    count, kept = rows * columns // block, []
    distinct = count if fill is None else min(count, 61)  # few extreme blocks have moderate scales
    while sum(map(len, kept)) < distinct:
        raw = rng.integers(0, 256, (4 * count + 64, size), np.uint8)
        if fill is not None:
            raw[rng.random(raw.shape) < 0.9] = fill
        with np.errstate(all="ignore"):
            peak = np.abs(gguf.dequantize(raw, type)).max(axis=1)
        kept.append(raw[(peak > 1e-2) & (peak < 1e2)])
    return np.resize(np.concatenate(kept), (count, size)).reshape(rows, -1)
