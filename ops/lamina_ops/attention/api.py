import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lamina_ops.attention import cpu, xla
from lamina_ops.attention.pages import PAGE_SIZE, KeyValuePages, Placement
from lamina_ops.backend import Backend, dispatch
from lamina_ops.native.launch import Cpu

NO_WINDOW = 2**31 - 1


@functools.partial(jax.jit, static_argnames=("backend", "scale", "window"))
def paged_attention(
    q: Float[Array, "rows heads key_size"],
    k: Float[Array, "rows kv_heads key_size"],
    v: Float[Array, "rows kv_heads value_size"],
    pages: KeyValuePages,
    placement: Placement,
    backend: Backend,
    scale: float,
    window: int | None = None,
    live: Int[Array, ""] | None = None,
) -> tuple[Float[Array, "rows heads value_size"], KeyValuePages]:
    """Write each row's key and value, then attend to its own slot and the `window - 1` before it.

    Prefill and decode rows may be mixed. A row's bits do not depend on the other rows, nor on which
    call wrote the slots that it reads.
    """
    (rows, heads, key_size), (_, kv_heads, value_size), count = q.shape, v.shape, pages.keys.shape[1]
    given = [k, v, pages.keys, pages.values, placement.sequences, placement.slots]
    needed = [
        (rows, kv_heads, key_size), (rows, kv_heads, value_size), (kv_heads, count, key_size, PAGE_SIZE),
        (kv_heads, count, PAGE_SIZE, value_size + -value_size % PAGE_SIZE), (rows,), (rows,),
    ]  # fmt: skip
    shapes = [array.shape for array in given]
    if shapes != needed or heads % kv_heads or not count * placement.page_table.size:
        raise ValueError(f"queries of {q.shape} do not fit keys, values, pages and placement of {shapes}")
    placement = jax.tree.map(lambda array: array.astype(jnp.int32), placement)
    if live is not None:
        slots = jnp.where(jnp.arange(rows) < live, placement.slots, -1)
        placement = Placement(placement.sequences, slots, placement.page_table)
    span = min(window or NO_WINDOW, NO_WINDOW)
    exact = backend.precision == "exact"
    reference = functools.partial(xla.paged_attention, scale=scale, window=span, exact=exact)
    kernel = functools.partial(cpu.paged_attention, scale=scale, window=span)
    return dispatch(
        backend, reference, kernel, live, *(x.astype(jnp.float32) for x in (q, k, v)), pages, placement
    )


@functools.partial(jax.jit, static_argnames=("backend", "scale", "window"))
def causal_attention(
    q: Float[Array, "rows heads key_size"],
    k: Float[Array, "rows kv_heads key_size"],
    v: Float[Array, "rows kv_heads value_size"],
    backend: Backend,
    scale: float,
    window: int | None = None,
) -> Float[Array, "rows heads value_size"]:
    """Attention within one whole sequence, with no cache to keep. Keys and values stay in float32."""

    def kernel(device: Cpu, live: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        slots, count = jnp.arange(len(q)), math.ceil(len(q) / PAGE_SIZE)
        pages = KeyValuePages.empty(count, k.shape[1], k.shape[2], v.shape[2], jnp.float32)
        return paged_attention(
            q, k, v, pages, Placement(0 * slots, slots, jnp.arange(count)[None]), backend, scale, window
        )[0]

    reference = functools.partial(
        xla.causal_attention, scale=scale, window=window or NO_WINDOW, exact=backend.precision == "exact"
    )
    return dispatch(backend, reference, kernel, None, *(x.astype(jnp.float32) for x in (q, k, v)))
