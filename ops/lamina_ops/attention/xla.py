"""The reference: gather each row's pages, a stretch of the context at a time."""

import jax
import jax.numpy as jnp
import numpy as np

from lamina_ops.attention.pages import PAGE_SIZE, KeyValuePages, Placement
from lamina_ops.invariant import by_tiles, halving_sum

ROWS_PER_TILE, PAGES_PER_STRETCH = 8, 8
LOWEST_PEAK = -1e30  # finite, so that a stretch with nothing visible changes nothing

State = tuple[jax.Array, jax.Array, jax.Array]  # the largest score, the sum of weights, the weighted values


def _write(pages: KeyValuePages, k: jax.Array, v: jax.Array, placement: Placement) -> KeyValuePages:
    table, slots = placement.page_table, placement.slots
    page = table.at[placement.sequences, slots // PAGE_SIZE].get(
        mode="fill", fill_value=pages.keys.shape[1], wrap_negative_indices=False
    )
    keys = pages.keys.at[:, page, :, slots % PAGE_SIZE].set(k.astype(pages.keys.dtype), mode="drop")
    v = v.swapaxes(0, 1).astype(pages.values.dtype)
    return KeyValuePages(keys, pages.values.at[:, page, slots % PAGE_SIZE, : v.shape[-1]].set(v, mode="drop"))


def paged_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, pages: KeyValuePages, placement: Placement,
    *, scale: float, window: int, exact: bool,
) -> tuple[jax.Array, KeyValuePages]:  # fmt: skip
    pages, precision = _write(pages, k, v, placement), "highest" if exact else None
    table = jnp.pad(placement.page_table, ((0, 0), (0, -placement.page_table.shape[1] % PAGES_PER_STRETCH)))
    stretches = table.reshape(len(table), -1, PAGES_PER_STRETCH).swapaxes(0, 1)
    offsets = np.arange(PAGES_PER_STRETCH * PAGE_SIZE)

    def attend(q: jax.Array, sequences: jax.Array, slots: jax.Array) -> jax.Array:
        def add_stretch(state: State, stretch: jax.Array, visible: jax.Array) -> State:
            peak, total, mixed = state
            keys = pages.keys[:, stretch[sequences]].astype(jnp.float32)
            values = pages.values[:, stretch[sequences]].astype(jnp.float32)[..., : v.shape[-1]]
            # A slot that is not visible may hold anything, and zero times infinity is NaN.
            values = jnp.where(visible[..., None], values.reshape(*values.shape[:2], len(offsets), -1), 0)
            scores = jnp.einsum("thgd,htpds->thgps", q, keys, precision=precision)
            scores = jnp.where(visible[:, None, None], scores.reshape(*q.shape[:3], -1), -jnp.inf)
            new_peak = jax.lax.stop_gradient(jnp.maximum(peak, scores.max(-1, keepdims=True)))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            mixed = fade * mixed + jnp.einsum("thgs,htsd->thgd", weights, values, precision=precision)
            return new_peak, fade * total + halving_sum(weights), mixed

        def visit(state: State, step: tuple[jax.Array, jax.Array]) -> tuple[State, None]:
            age = slots[:, None] - (step[0] * len(offsets) + offsets)
            visible = (age >= 0) & (age < window)
            return jax.lax.cond(
                visible.any(), add_stretch, lambda *same: same[0], state, step[1], visible
            ), None

        zeros = jnp.zeros_like(q[..., :1])
        start = (zeros + LOWEST_PEAK, zeros, zeros.repeat(v.shape[-1], axis=-1))
        (_, total, mixed), _ = jax.lax.scan(visit, start, (jnp.arange(len(stretches)), stretches))
        return mixed / jnp.maximum(total, 0.5)  # at least 1, except in padding

    grouped = scale * q.reshape(len(q), k.shape[1], -1, q.shape[-1])
    mixed = by_tiles(attend, ROWS_PER_TILE, grouped, placement.sequences, placement.slots)
    return mixed.reshape(*q.shape[:2], -1), pages


def causal_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, *, scale: float, window: int, exact: bool
) -> jax.Array:
    """With the whole score matrix at once, which is the cheapest form to differentiate."""
    age, precision = jnp.arange(len(q))[:, None] - jnp.arange(len(q)), "highest" if exact else None
    grouped = scale * q.reshape(len(q), k.shape[1], -1, q.shape[-1])
    scores = jnp.einsum("thgd,shd->hgts", grouped, k, precision=precision)
    weights = jax.nn.softmax(scores, where=(age >= 0) & (age < window))
    return jnp.einsum("hgts,shd->thgd", weights, v, precision=precision).reshape(*q.shape[:2], -1)
