"""Reductions in plain JAX whose bits, for one row, do not depend on how many rows there are.

XLA picks the order of a sum or a dot product from the whole shape, so neither can be used as it is.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def halving_sum(x: jax.Array) -> jax.Array:
    """The sum over the last axis, which is kept, from elementwise additions."""
    x = jax.lax.optimization_barrier(x)  # or XLA may fuse a product into the first addition, or not
    while (width := x.shape[-1]) > 1:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width % 2)])
        x = x[..., : (width + 1) // 2] + x[..., (width + 1) // 2 :]
    return x


def by_tiles(function: Callable[..., Any], size: int, *arrays: jax.Array) -> Any:
    """Apply `function` to `size` rows of the arrays at a time, so that it always sees one shape."""
    rows = len(arrays[0])

    def tiled(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, -rows % size)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(-1, size, *array.shape[1:])

    def apply(tile: list[jax.Array]) -> Any:
        # XLA inlines a loop of one turn. The barriers keep it from fusing the neighbours in then.
        return jax.lax.optimization_barrier(function(*jax.lax.optimization_barrier(tile)))

    results = jax.lax.map(apply, [tiled(array) for array in arrays])
    return jax.tree.map(lambda result: result.reshape(-1, *result.shape[2:])[:rows], results)
