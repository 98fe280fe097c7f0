import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lamina_ops.backend import Backend, dispatch
from lamina_ops.matmul import cpu, xla
from lamina_ops.quant.matrix import QuantizedMatrix


def matmul(
    x: Float[Array, "rows columns"],
    matrix: QuantizedMatrix,
    backend: Backend,
    add: Float[Array, "rows outputs"] | None = None,
    live: Int[Array, ""] | None = None,
) -> Float[Array, "rows outputs"]:
    """`x @ matrix.T + add`, in float32. A row's bits do not depend on the other rows."""
    return _matmul(x, (matrix,), add, live, backend)[0]


def matmuls(
    x: Float[Array, "rows columns"],
    matrices: Sequence[QuantizedMatrix],
    backend: Backend,
    live: Int[Array, ""] | None = None,
) -> tuple[Float[Array, "rows _"], ...]:
    """`matmul` with each matrix, in one call that rounds `x` once."""
    return _matmul(x, tuple(matrices), None, live, backend)


@functools.partial(jax.jit, static_argnames="backend")
def _matmul(
    x: jax.Array, matrices: tuple[QuantizedMatrix, ...], add: jax.Array | None, live: Any, backend: Backend
) -> tuple[jax.Array, ...]:
    for matrix in matrices:
        if x.ndim != 2 or x.shape[1] != matrix.shape[1] or matrix.words.shape[2:3] != (matrix.format.words,):
            raise ValueError(f"cannot multiply {x.shape} by the transpose of a matrix of {matrix.shape}")
        if add is not None:
            add = jnp.broadcast_to(add.astype(jnp.float32), (len(x), matrix.shape[0]))
    exact = backend.precision == "exact"
    reference, kernel = (functools.partial(form.matmul, exact=exact) for form in (xla, cpu))
    return dispatch(
        backend, reference, kernel, live, x.astype(jnp.float32), matrices, add, wrap=_with_vmap_rule
    )


def _with_vmap_rule(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A mapped axis joins the rows, so that the weights are read once."""
    mappable = jax.custom_batching.custom_vmap(kernel)

    @mappable.def_vmap
    def _(size: int, mapped: list[Any], live: Any, x: Any, matrices: Any, add: Any) -> tuple[Any, Any]:
        if any(jax.tree.leaves(mapped[2])):
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
            one_by_one = jax.vmap(jax.custom_batching.sequential_vmap(kernel), axes)
            return one_by_one(live, x, matrices, add), (True,) * len(matrices)

        def folded(array: jax.Array) -> jax.Array:
            return jnp.broadcast_to(array, (size, *array.shape[-2:])).reshape(-1, array.shape[-1])

        products = mappable(jnp.int32(size * x.shape[-2]), folded(x), matrices, jax.tree.map(folded, add))
        return tuple(y.reshape(size, -1, y.shape[-1]) for y in products), (True,) * len(matrices)

    return mappable
