"""Low-rank updates that each row scales for itself. Factors come in groups of a few ranks.

A row skips the groups whose scale is 0 and takes the others in order, so its bits depend neither on the
other rows nor on the groups that it does not use.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lamina_ops.backend import Backend
from lamina_ops.dispatch import dispatch, live_or_all
from lamina_ops.low_rank import cpu, xla


@functools.partial(jax.jit, static_argnames="backend")
def shrink(
    x: Float[Array, "rows columns"],
    factors: Float[Array, "groups size columns"],
    scales: Float[Array, "rows groups"],
    backend: Backend,
    live: Int[Array, ""] | None = None,
) -> Float[Array, "rows groups size"]:
    """Each row's dot product with each factor, unscaled. It is 0 where the scale is."""
    if x.shape[1:] != factors.shape[2:] or scales.shape != (len(x), len(factors)):
        raise ValueError(f"cannot shrink {x.shape} by {factors.shape} with scales of {scales.shape}")
    form = (
        functools.partial(cpu.shrink, backend.cpu) if backend.cpu else functools.partial(xla.shrink, backend)
    )
    arrays = (array.astype(jnp.float32) for array in (x, factors, scales))
    return dispatch(form, functools.partial(xla.plain_shrink, backend), live_or_all(live, len(x)), *arrays)


@functools.partial(jax.jit, static_argnames="backend")
def expand(
    y: Float[Array, "rows outputs"],
    weights: Float[Array, "rows groups size"],
    factors: Float[Array, "groups size outputs"],
    scales: Float[Array, "rows groups"],
    backend: Backend,
    live: Int[Array, ""] | None = None,
) -> Float[Array, "rows outputs"]:
    """`y` plus each factor times its weight and its group's scale."""
    groups, size, outputs = factors.shape
    if (y.shape[1:], weights.shape, scales.shape) != ((outputs,), (len(y), groups, size), (len(y), groups)):
        raise ValueError(f"cannot add {weights.shape} times {factors.shape} and {scales.shape} to {y.shape}")
    form = (
        functools.partial(cpu.expand, backend.cpu) if backend.cpu else functools.partial(xla.expand, backend)
    )
    arrays = (array.astype(jnp.float32) for array in (y, weights, factors, scales))
    return dispatch(form, functools.partial(xla.plain_expand, backend), live_or_all(live, len(y)), *arrays)
