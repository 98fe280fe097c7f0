"""The references."""

import jax
import jax.numpy as jnp

from lamina_ops.invariant import halving_sum


def rms_norm(x: jax.Array, weight: jax.Array, *, epsilon: float) -> jax.Array:
    return x * jax.lax.rsqrt(halving_sum(x * x) / x.shape[-1] + epsilon) * weight


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def rotate(xs: tuple[jax.Array, ...], cos: jax.Array, sin: jax.Array) -> tuple[jax.Array, ...]:
    def rotated(x: jax.Array) -> jax.Array:
        partners = x.reshape(*x.shape[:-1], -1, 2)[..., ::-1].reshape(x.shape)
        return x * cos[:, None] + partners * sin[:, None]

    return tuple(map(rotated, xs))


def softmax_summary(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    peak = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    return logits.argmax(-1).astype(jnp.int32), (peak + jnp.log(halving_sum(jnp.exp(logits - peak))))[:, 0]


def _ordered(bits: jax.Array) -> jax.Array:
    """Maps a float's bits to an integer that sorts as the float does, and back."""
    return jnp.where(bits < 0, jnp.int32(-(2**31)) - bits, bits)


def cutoff(scores: jax.Array, weights: jax.Array, share: jax.Array) -> jax.Array:
    keys, needed = _ordered(scores.view(jnp.int32)), share[:, None] * halving_sum(weights)

    def try_bit(index: jax.Array, found: jax.Array) -> jax.Array:
        higher = found + (jnp.int32(1) << (31 - index).astype(jnp.int32))
        return jnp.where(halving_sum(jnp.where(keys >= higher, weights, 0)) >= needed, higher, found)

    lowest = jnp.full_like(keys[:, :1], -(2**31))
    return _ordered(jax.lax.fori_loop(0, 32, try_bit, lowest))[:, 0].view(jnp.float32)
