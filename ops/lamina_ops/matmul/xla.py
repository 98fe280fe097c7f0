"""The reference: expand the weights, then multiply."""

import jax
import jax.numpy as jnp

from lamina_ops.backend import Backend
from lamina_ops.invariant import by_tiles
from lamina_ops.quant.matrix import QuantizedMatrix

ROWS_PER_DOT = 32


def matmul(
    backend: Backend,
    live: jax.Array,
    x: jax.Array,
    matrices: tuple[QuantizedMatrix, ...],
    add: jax.Array | None,
) -> tuple[jax.Array, ...]:
    # Tied to x, the weights cannot be expanded early or outside a loop, which would expand them all at once.
    x, matrices = jax.lax.optimization_barrier((x, matrices))
    dense = [matrix.dequantize() for matrix in matrices]

    def multiply(rows: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jnp.einsum("tk,nk->tn", rows, w, precision=backend.dot_precision) for w in dense)

    products = by_tiles(multiply, ROWS_PER_DOT, x)
    return products if add is None else tuple(product + add for product in products)


def grouped_matmul(backend: Backend, x: jax.Array, stack: QuantizedMatrix, offsets: jax.Array) -> jax.Array:
    rows = jnp.arange(len(x))[:, None]

    def add_group(
        out: jax.Array, group: tuple[QuantizedMatrix, jax.Array, jax.Array]
    ) -> tuple[jax.Array, None]:
        matrix, start, end = group

        def with_products() -> jax.Array:
            return jnp.where((rows >= start) & (rows < end), matmul(backend, end, x, (matrix,), None)[0], out)

        return jax.lax.cond(start < end, with_products, lambda: out), None

    zeros = jnp.zeros((len(x), stack.shape[0]), jnp.float32)
    return jax.lax.scan(add_group, zeros, (stack, offsets[:-1], offsets[1:]))[0]
