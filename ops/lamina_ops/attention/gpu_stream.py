"""Brings a pool's pages into shared memory ahead of their use, and expands quantized ones there."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from lamina_ops.attention.encoding import GROUP
from lamina_ops.attention.gpu_plan import TILE, Plan, operand_type
from lamina_ops.attention.gpu_registers import COLUMN, across, copy, fence, indices, load, plgpu, swizzled
from lamina_ops.attention.pool import Pool

Range = tuple[jax.Array, jax.Array]  # the first and last slot, counted from a page's start


def barriers(pool: Pool, plan: Plan) -> Any:
    copies = len(jax.tree.leaves(pool))
    return plgpu.Barrier(num_arrivals=copies, num_barriers=plan.stages) if plan.hopper else None


def buffers(pool: Pool, width: int, plan: Plan) -> list[Any]:
    """The shared memory of a `Stream` of `width` columns."""
    stored = min(width, pool.data.shape[-1])
    data = swizzled((plan.stages, TILE, stored), pool.data.dtype)
    if pool.scales is None:
        return [data]
    scales = plgpu.SMEM((plan.stages, *pool.scales.shape[2:]), jnp.float32)
    return [data, scales, swizzled((TILE, width), operand_type(pool))]


@dataclasses.dataclass(frozen=True)
class Stream:
    """One head's pages, or a chunk of their columns."""

    plan: Plan
    pool: Any  # a `Pool` of references
    head: jax.Array
    first_column: Any
    barriers: Any  # only for TMA
    data: Any
    scales: Any = None
    expanded: Any = None

    def fetch(self, page: jax.Array, stage: jax.Array) -> None:
        start = pl.multiple_of(jax.lax.rem(self.first_column, self.pool.data.shape[-1]), TILE)
        copies = [(self.pool.data.at[self.head, page, :, pl.ds(start, self.data.shape[-1])], self.data)]
        if self.scales is not None:
            copies.append((self.pool.scales.at[self.head, page], self.scales))
        for source, ring in copies:
            if self.plan.hopper:
                plgpu.copy_gmem_to_smem(source, ring.at[stage], self.barriers.at[stage])
            elif ring is self.scales:
                ring[stage] = source[...]
            else:  # Pallas has no asynchronous copy that works on all other cards
                copy(source, ring.at[stage])

    def take(self, stage: jax.Array, seen: Range | None = None) -> Any:
        """A page as 16-bit floats. Slots outside `seen` become zeros, as zero times NaN is NaN."""
        if self.plan.hopper:
            plgpu.barrier_wait(self.barriers.at[stage])
        if self.scales is not None:
            blocks = self.expanded.shape[-1] // TILE
            pl.loop(0, blocks)(lambda block: self._expand(stage, block * TILE, seen))
            fence(self.plan)
            return self.expanded
        if seen is not None:

            @pl.when((seen[0] > 0) | (seen[1] < TILE - 1))
            def _() -> None:
                @pl.loop(0, self.data.shape[-1] // TILE)
                def _(block: jax.Array) -> None:
                    columns = self.data.at[stage, :, pl.ds(block * TILE, TILE)]
                    columns[...] = _zero_unseen(columns[...], seen)

                fence(self.plan)

        return self.data.at[stage]

    def _expand(self, stage: jax.Array, column: jax.Array, seen: Range | None) -> None:
        in_vector, start = self.first_column + column, jax.lax.rem(column, self.data.shape[-1])
        packed = load(self.data.at[stage, :, pl.ds(pl.multiple_of(start, TILE), TILE)]).astype(jnp.int16)
        if self.pool.type == "q4_0":
            shift = 4 * jax.lax.div(in_vector, self.pool.data.shape[-1])
            codes = _low_bits_as_float(packed >> shift.astype(jnp.int16), 4)
        else:
            codes = _low_bits_as_float(packed, 8)
        group = jax.lax.div(in_vector, GROUP)
        columns = [load(self.scales.at[stage, group + i], COLUMN) for i in range(TILE // GROUP)]
        scales = jnp.concatenate([across(x.astype(jnp.float16), GROUP) for x in columns], axis=1)
        scales = scales if seen is None else _zero_unseen(scales, seen)
        self.expanded[:, pl.ds(column, TILE)] = codes * scales


def _low_bits_as_float(packed: jax.Array, bits: int) -> jax.Array:
    """Signed codes, by way of the last bits of 1024.0: a conversion would take several times as long."""
    sign = 2 ** (bits - 1)
    biased = (packed & (2**bits - 1)) ^ (0x6400 | sign)
    return jax.lax.bitcast_convert_type(biased, jnp.float16) - (1024 + sign)


def _zero_unseen(block: jax.Array, seen: Range) -> jax.Array:
    return jnp.where((indices(0) >= seen[0]) & (indices(0) <= seen[1]), block, 0)
