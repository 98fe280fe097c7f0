"""How a tuned form borrows its derivatives from the reference."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def dispatch(form: Callable[..., Any], reference: Callable[..., Any], *arrays: Any) -> Any:
    """`form(*arrays)`, with the derivatives of `reference`.

    They are recomputed in the backward pass, so that no expanded weight is kept for it.
    """
    op = jax.custom_jvp(lambda *arrays: form(*arrays))

    @op.defjvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        return op(*primals), jax.jvp(jax.checkpoint(reference), primals, tangents)[1]

    return op(*arrays)


def live_or_all(live: Any, rows: int) -> jax.Array:
    return jnp.asarray(rows if live is None else live, jnp.int32)
