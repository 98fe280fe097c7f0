import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lamina_ops import pallas
from lamina_ops.attention import cpu, xla
from lamina_ops.attention.encoding import CacheType, Encoding
from lamina_ops.attention.pages import KeyValuePages, Placement, Scoring, Sight, write
from lamina_ops.attention.pool import outline
from lamina_ops.backend import Backend
from lamina_ops.dispatch import dispatch


@functools.partial(jax.jit, static_argnames=("backend", "scale", "window", "soft_cap", "causal"))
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
    *,
    soft_cap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    causal: bool = True,
) -> tuple[Float[Array, "rows heads value_size"], KeyValuePages]:
    """Write each row's key and value, then attend to the slots that are less than `window` from its own.

    Prefill and decode rows may be mixed. A row's bits do not depend on the other rows, nor on which call
    wrote the slots that it reads. A sink is one more score in a head's softmax, with no value.
    """
    (rows, heads, key_size), (_, kv_heads, value_size), count = q.shape, v.shape, pages.keys.data.shape[1]
    empty = functools.partial(
        KeyValuePages.empty, count, kv_heads, key_size, value_size, backend, *pages.encodings
    )
    given = [k.shape, len(v), placement.sequences.shape, placement.slots.shape, outline(pages)]
    needed = [(rows, kv_heads, key_size), rows, (rows,), (rows,), outline(jax.eval_shape(empty))]
    if given != needed or heads % kv_heads or not count * placement.page_table.size:
        raise ValueError(f"queries of {q.shape} do not fit the keys, values, placement and pages: {given}")
    sight, scoring = Sight.of(placement, pages.keys, live, window, causal), Scoring(scale, soft_cap)
    sinks = None if sinks is None else jnp.broadcast_to(sinks.astype(jnp.float32), heads)

    def after_writing(attend: Callable[..., jax.Array]) -> Callable[..., Any]:
        def form(
            q: Any, k: Any, v: Any, pages: Any, sight: Sight, sinks: Any
        ) -> tuple[jax.Array, KeyValuePages]:
            pages = write(pages, k, v, sight)
            mixed = attend(backend, pages.keys.encoding.turn(q), pages, sight, sinks, scoring)
            return pages.values.encoding.turn(mixed), pages

        return form

    form = reference = after_writing(xla.attend)
    if attention_implementation(heads, pages, backend, soft_cap, sinks is not None) != "xla":
        if backend.cpu:
            form = functools.partial(cpu.paged_attention, backend.cpu, scoring=scoring)
        else:
            form = after_writing(pallas.kernels("attention", backend).attend)
    return dispatch(form, reference, *(x.astype(jnp.float32) for x in (q, k, v)), pages, sight, sinks)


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

    def paged(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        slots, count = jnp.arange(len(q)), math.ceil(len(q) / backend.page_size)
        pages = KeyValuePages.empty(count, k.shape[1], k.shape[2], v.shape[2], backend, Encoding("f32"))
        placement = Placement(0 * slots, slots, jnp.arange(count)[None])
        return paged_attention(q, k, v, pages, placement, backend, scale, window)[0]

    dense = functools.partial(xla.causal_attention, backend, scoring=Scoring(scale), window=window or len(q))
    return dispatch(paged if backend.cpu else dense, dense, *(x.astype(jnp.float32) for x in (q, k, v)))


@functools.partial(jax.jit, static_argnames=("backend", "scale", "window"))
def attention_pattern(
    q: Float[Array, "rows heads key_size"],
    k: Float[Array, "rows kv_heads key_size"],
    backend: Backend,
    scale: float,
    window: int | None = None,
) -> Float[Array, "heads rows rows"]:
    """The weights that `causal_attention` gives each query's keys, which its kernels never hold whole."""
    pattern = xla.attention_pattern(backend, q, k, Scoring(scale), window or len(q))
    return jax.lax.optimization_barrier(pattern)  # so that every reader gets the same bits


@functools.partial(jax.jit, static_argnames="backend")
def mix_values(
    pattern: Float[Array, "heads rows rows"], v: Float[Array, "rows kv_heads value_size"], backend: Backend
) -> Float[Array, "rows heads value_size"]:
    """The second half of `causal_attention`, after `attention_pattern`."""
    return xla.mix_values(backend, pattern, v)


def attention_implementation(
    heads: int, pages: KeyValuePages, backend: Backend, soft_cap: float | None = None, has_sinks: bool = False
) -> str:
    """Which form `paged_attention` runs on such pages."""
    keys, group = pages.keys, heads // len(pages.keys.data)
    if backend.cpu:
        return backend.implementation if cpu.rows_that_fit(group, pages) else "xla"
    case = group, keys.size, pages.values.size, keys.type, pages.values.type
    return pallas.if_it_agrees(backend, "attention", _trial, case, soft_cap, has_sinks)


def _trial(
    backend: Backend,
    group: int,
    key_size: int,
    value_size: int,
    key_type: CacheType,
    value_type: CacheType,
    soft_cap: Any,
    has_sinks: bool,
) -> list[tuple[jax.Array, jax.Array]]:
    """The kernel's results and the reference's, for a ragged prefill and then for a deep decode."""
    random, depth = np.random.default_rng(0), 1100
    count = math.ceil(depth / backend.page_size)
    table, slots = random.permutation(2 * count).reshape(2, count), np.arange(depth)
    sinks, scoring = random.normal(size=2 * group).astype(np.float32), Scoring(key_size**-0.5, soft_cap)
    k, v = (random.standard_normal((2 * depth, 2, size), np.float32) for size in (key_size, value_size))

    def run(q: Any, k: Any, v: Any, everything: Placement, asked: Placement) -> tuple[jax.Array, jax.Array]:
        pages = KeyValuePages.empty(
            2 * count, 2, key_size, value_size, backend, Encoding(key_type), Encoding(value_type)
        )
        pages = write(pages, k, v, Sight.of(everything, pages.keys, None, None, True))
        sight = Sight.of(asked, pages.keys, None, None, True)
        arguments: tuple[Any, ...] = backend, q, pages, sight, sinks if has_sinks else None, scoring
        return pallas.kernels("attention", backend).attend(*arguments), xla.attend(*arguments)

    everything = Placement(np.repeat([0, 1], depth), np.tile(slots, 2), table)
    long = max(90, 600 // group)  # enough queries that a GPU does not split their context
    prefill = Placement(np.repeat([0, 1], [long, 38]), np.r_[slots[:long], slots[-38:]], table)
    decode = Placement(np.array([0, 1]), slots[[-1, 7]], table)
    return [
        jax.jit(run)(
            2 * random.standard_normal((len(p.slots), 2 * group, key_size), np.float32), k, v, everything, p
        )
        for p in (prefill, decode)
    ]
