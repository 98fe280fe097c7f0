"""How the TPU kernel reads weights: a register holds the same word of 8 blocks, for 128 rows.

Scales then have the shape of codes, so every format decodes with no move across lanes or sublanes.
In return the columns come out of order, and `in_expanded_order` gives the activations the same order.
"""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from lamina_ops.quant.formats import Floats, Format, Integers, Quad

SPAN = 2048  # columns that are expanded together: 8 of the largest blocks
QUADS = 8  # that are decoded together, which fills whole registers with any count of blocks


def in_expanded_order(x: jax.Array, format: Format) -> jax.Array:
    """Rows of whole blocks, with each span's columns in the order that `Span.expand` gives."""
    run = (QUADS, 4) if format.codes else (1, 1)

    def reorder(spans: jax.Array) -> jax.Array:
        blocks = min(SPAN, spans.shape[1]) // format.columns
        split = spans.reshape(len(x), -1, blocks, format.columns // (run[0] * run[1]), *run)
        return split.transpose(0, 1, 3, 5, 4, 2).reshape(spans.shape)

    parts = jnp.split(x, [x.shape[1] // SPAN * SPAN], axis=1)
    return jnp.concatenate([reorder(part) for part in parts if part.size], axis=1)


class Span:
    """Consecutive blocks of some rows. `word(i)` gives word `i` of each, as uint32[blocks, rows]."""

    def __init__(self, word: Callable[[int], jax.Array], format: Format) -> None:
        self.format = format
        self._word, self._float = functools.cache(word), functools.cache(self._read_float)
        self._codes, self._for_group = functools.cache(self._read_codes), functools.cache(self._read_group)

    def expand(self) -> jax.Array:
        """bfloat16[columns, rows]: each weight's exact value, rounded once."""
        format = self.format
        if format.codes is None:
            pieces = [self._float(format.scales, column) for column in range(format.columns)]
        else:
            starts = range(0, format.columns // 4, QUADS)
            pieces = [piece for start in starts for piece in self._weights(format.codes, start)]
        return jnp.concatenate(pieces).astype(jnp.bfloat16)

    def _weights(self, field: Integers, start: int) -> list[jax.Array]:
        """For each of the 4 bytes, its weights in the quads from `start` on."""
        format, quads = self.format, range(start, start + QUADS)

        def for_quads(floats: Floats, integers: Integers | None) -> jax.Array:
            return jnp.concatenate([self._for_group(floats, integers, 4 * i // format.group) for i in quads])

        codes = jnp.concatenate([self._codes(field.quads[quad]) for quad in quads])
        scales = for_quads(format.scales, format.group_scales)
        weights = [_scaled_levels(codes, byte, field, scales) for byte in range(4)]
        if format.minimums is None:
            return weights
        minimums = for_quads(format.minimums, format.group_minimums)
        return [weight - minimums for weight in weights]

    def _read_codes(self, quad: Quad) -> jax.Array:
        parts = (_moved(self._word(b.word), b.shift, b.position) & np.uint32(b.mask) for b in quad)
        return functools.reduce(operator.or_, parts)

    def _read_group(self, floats: Floats, integers: Integers | None, group: int) -> jax.Array:
        value = self._float(floats, group * self.format.group * floats.count // self.format.columns)
        if integers is None:
            return value
        return _scaled_levels(self._codes(integers.quads[group // 4]), group % 4, integers, value)

    def _read_float(self, floats: Floats, index: int) -> jax.Array:
        word, shift = floats.locate(index)
        raw = _signed(_moved(self._word(word), shift, 0))
        match floats.kind:
            case "f32":
                return _as_float(raw)
            case "bf16":
                return _as_float(raw << 16)
            case "f16":
                size = raw & 0x7FFF
                value = jnp.where(size < 0x7C00, small_float(size, 10, bias=15), jnp.nan)
                return jnp.where(raw & 0x8000 == 0, value, -value)
            case "half-e8m0":
                return _as_float(jnp.maximum(raw & 255, 1) - 1 << 23)
            case "half-ue4m3":
                return jnp.where(raw & 255 == 127, 0.0, small_float(raw & 127, 3, bias=8))


def _scaled_levels(codes: jax.Array, byte: int, field: Integers, scales: jax.Array) -> jax.Array:
    if field.table:
        return _look_up(field.table, codes, 8 * byte).astype(jnp.float32) * scales
    # A low byte stays in its place, and the scale, which many registers share, makes up for that.
    place = 8 * byte % 24
    levels = _signed(codes >> 24 if byte == 3 else codes & 255 << place)
    levels = levels - (field.zero << place) if field.zero else levels
    return levels.astype(jnp.float32) * (scales * 2.0**-place if place else scales)


def _look_up(table: tuple[int, ...], codes: jax.Array, place: int) -> jax.Array:
    """Sixteen int8 fill four words. A code's two high bits choose the word, and its low bits the byte."""
    words = [int(word) for word in np.array(table, np.int8).view(">i4")]
    even, low = (_signed(codes & bit << place) == 0 for bit in (4, 8))
    word = jnp.where(low, jnp.where(even, words[0], words[1]), jnp.where(even, words[2], words[3]))
    return word << _signed(_moved(codes, place, 3) & 24) >> 24


def small_float(bits: jax.Array, fraction_bits: int, bias: int) -> jax.Array:
    """An unsigned float of a kind that TPUs lack. They flush denormals, so those go by way of an integer."""
    normal = _as_float((bits << 23 - fraction_bits) + (127 - bias << 23))
    denormal = bits.astype(jnp.float32) * 2.0 ** (1 - bias - fraction_bits)
    return jnp.where(bits < 2**fraction_bits, denormal, normal)


def _moved(words: jax.Array, source: int, target: int) -> jax.Array:
    """Shifted so that bit `source` becomes bit `target`."""
    if source == target:
        return words
    return words >> source - target if source > target else words << target - source


def _signed(words: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(words, jnp.int32)


def _as_float(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)
