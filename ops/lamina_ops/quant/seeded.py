"""Matrices made from a seed, on the device, for checks and benchmarks that have no file."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from lamina_ops.backend import Backend
from lamina_ops.quant.formats import FLOAT_BITS, Floats, Format, Integers
from lamina_ops.quant.matrix import QuantizedMatrix


def _bits_near(size: float, floats: Floats) -> tuple[int, int]:
    """The bits of a float of about this size, and the bits that may vary without leaving it."""
    match floats.kind:
        case "f32":
            return int(np.float32(size).view(np.uint32)), 0x007FFFFF
        case "bf16":
            return int(np.float32(size).view(np.uint32)) >> 16, 0x007F
        case "f16":
            return int(np.float16(size).view(np.uint16)), 0x003F if size < 2**-14 else 0x03FF
        case "half-e8m0":
            return 128 + round(np.log2(size)), 1
        case "half-ue4m3":
            return 0x08, 0x07


def _spread(field: Integers | None) -> float:
    return float(np.sqrt(np.mean(np.square(field.levels)))) if field else 1.0


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def seeded_matrix(format: Format, rows: int, columns: int, backend: Backend, seed: int) -> QuantizedMatrix:
    """Random codes, with scales that keep a product about as large as its input."""
    scale = columns**-0.5 / _spread(format.codes) / _spread(format.group_scales)
    fields = [(format.scales, scale)]
    if format.minimums and format.codes:
        fields.append((format.minimums, scale * float(np.mean(format.codes.levels))))
    free, fixed = np.full(format.words, 2**32 - 1, np.uint32), np.zeros(format.words, np.uint32)
    for floats, size in fields:
        bits, varying = _bits_near(size, floats)
        width = FLOAT_BITS[floats.kind]
        pinned = (
            2**width - 1 & ~varying & ~(0 if format.codes else 1 << width - 1)
        )  # a float weight's sign is free
        for word, shift in map(floats.locate, range(floats.count)):
            free[word] &= ~np.uint32(pinned << shift)
            fixed[word] |= np.uint32((bits & pinned) << shift)
    matrix = QuantizedMatrix.abstract(format, rows, columns, backend)
    words = jax.random.bits(jax.random.key(seed), matrix.words.shape, jnp.uint32)
    shape = words.shape[-2], 1  # of one block, or of all a row's blocks
    return dataclasses.replace(matrix, words=words & np.resize(free, shape) | np.resize(fixed, shape))
