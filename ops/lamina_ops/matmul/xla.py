"""The reference: expand the weights, then multiply."""

import jax
import jax.numpy as jnp

from lamina_ops.invariant import by_tiles
from lamina_ops.quant.matrix import QuantizedMatrix

ROWS_PER_DOT = 32


def matmul(
    x: jax.Array, matrices: tuple[QuantizedMatrix, ...], add: jax.Array | None, *, exact: bool
) -> tuple[jax.Array, ...]:
    # Tied to x, the weights cannot be expanded early or outside a loop, which would expand them all at once.
    x, matrices = jax.lax.optimization_barrier((x, matrices))
    dense = [matrix.dequantize() for matrix in matrices]

    def multiply(rows: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jnp.einsum("tk,nk->tn", rows, w, precision="highest" if exact else None) for w in dense)

    products = by_tiles(multiply, ROWS_PER_DOT, x)
    return products if add is None else tuple(product + add for product in products)
