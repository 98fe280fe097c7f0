"""The references. The plain ones give the derivatives, and their bits may depend on the batch."""

import jax
import jax.numpy as jnp

from lamina_ops.backend import Backend
from lamina_ops.invariant import by_tiles

ROWS_PER_DOT = 64


def plain_shrink(
    backend: Backend, live: jax.Array, x: jax.Array, factors: jax.Array, scales: jax.Array
) -> jax.Array:
    products = jnp.einsum("tk,grk->tgr", x, factors, precision=backend.dot_precision)
    return jnp.where(scales[..., None] != 0, products, 0)


def plain_expand(
    backend: Backend, live: jax.Array, y: jax.Array, weights: jax.Array, factors: jax.Array, scales: jax.Array
) -> jax.Array:
    return y + jnp.einsum(
        "tgr,grn->tn", weights * scales[..., None], factors, precision=backend.dot_precision
    )


def shrink(
    backend: Backend, live: jax.Array, x: jax.Array, factors: jax.Array, scales: jax.Array
) -> jax.Array:
    products = jax.lax.map(lambda group: _dot(backend, x, group.T), factors)
    return jnp.where(scales[..., None] != 0, products.swapaxes(0, 1), 0)


def expand(
    backend: Backend, live: jax.Array, y: jax.Array, weights: jax.Array, factors: jax.Array, scales: jax.Array
) -> jax.Array:
    def add_group(y: jax.Array, group: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        weights, factors, scales = group
        return jnp.where(scales[:, None] != 0, y + _dot(backend, weights * scales[:, None], factors), y), None

    return jax.lax.scan(add_group, y, (weights.swapaxes(0, 1), factors, scales.T))[0]


def _dot(backend: Backend, x: jax.Array, matrix: jax.Array) -> jax.Array:
    matrix = jax.lax.optimization_barrier(matrix)
    return by_tiles(lambda rows: jnp.dot(rows, matrix, precision=backend.dot_precision), ROWS_PER_DOT, x)
