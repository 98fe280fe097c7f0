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
