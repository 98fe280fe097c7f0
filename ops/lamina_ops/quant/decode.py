"""Blocks to float32, in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from lamina_ops.quant.formats import FLOAT_BITS, Bits, Floats, Format, Integers


def _split_words(words: jax.Array, bits: int) -> jax.Array:
    shifts = np.arange(0, 32, bits, dtype=np.uint32)
    return (words[..., None] >> shifts & np.uint32(2**bits - 1)).reshape(*words.shape[:-1], -1)


def _integers(words: jax.Array, field: Integers) -> jax.Array:
    quads = jnp.uint32(0)
    for index in range(max(map(len, field.quads))):
        parts = [quad[index] if index < len(quad) else Bits(0, 0, 0) for quad in field.quads]
        word, shift, _, position = np.array(parts, np.uint32).T
        quads |= words[..., word] >> shift << position & np.array([part.mask for part in parts], np.uint32)
    codes = _split_words(quads, 8).astype(jnp.int32)
    return (jnp.asarray(field.table)[codes] if field.table else codes - field.zero).astype(jnp.float32)


def _floats(words: jax.Array, field: Floats) -> jax.Array:
    bits = FLOAT_BITS[field.kind]
    first = 8 * field.byte // bits
    raw = _split_words(words, bits)[..., first : first + field.count]
    match field.kind:
        case "f32" | "bf16":
            return (raw << 32 - bits).view(jnp.float32)
        case "f16":
            return raw.astype(jnp.uint16).view(jnp.float16).astype(jnp.float32)
        case "half-e8m0":  # the two smallest are denormal, which XLA flushes to zero
            return (jnp.maximum(raw, 1) - 1 << 23).view(jnp.float32)
        case "half-ue4m3":
            value = (raw & 127).astype(jnp.uint8).view(jnp.float8_e4m3fn).astype(jnp.float32)
            return jnp.where(raw == 255, 240, jnp.where(raw == 127, 0, value / 2))


def _times(coarse: jax.Array, fine: jax.Array) -> jax.Array:
    """Multiply, with each number of `coarse` spread over its share of `fine`."""
    return (coarse[..., None] * fine.reshape(*coarse.shape, -1)).reshape(fine.shape)


def decode(words: UInt32[Array, "*blocks words"], format: Format) -> Float[Array, "*blocks columns"]:
    def for_groups(floats: Floats, groups: Integers | None) -> jax.Array:
        return _times(_floats(words, floats), _integers(words, groups)) if groups else _floats(words, floats)

    scales = for_groups(format.scales, format.group_scales)
    values = _times(scales, _integers(words, format.codes)) if format.codes else scales
    if format.minimums:
        values -= for_groups(format.minimums, format.group_minimums).repeat(format.group, axis=-1)
    return values
