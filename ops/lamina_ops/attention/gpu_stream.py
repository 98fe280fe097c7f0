"""Brings a pool's pages into shared memory ahead of their use, and expands quantized ones there."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lamina_ops.attention.gpu_plan import TILE, Plan
from lamina_ops.attention.pages import GROUP, Pool

MATRIX = plgpu.Layout.WGMMA
COLUMN = MATRIX.reduce(1)  # one number for each row of a matrix


def swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    line = plgpu.SwizzleTransform(TILE * jnp.dtype(dtype).itemsize)
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform((8, TILE)), line))


def indices(axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), axis, layout=MATRIX)


def across(column: jax.Array, width: int = TILE) -> jax.Array:
    return jax.lax.broadcast_in_dim(column, (TILE, width), [0])


def barriers(pool: Pool, plan: Plan) -> Any:
    return plgpu.Barrier(num_arrivals=len(jax.tree.leaves(pool)), num_barriers=plan.stages)


def buffers(pool: Pool, width: int, plan: Plan) -> list[Any]:
    """The shared memory of a `Stream` of `width` columns."""
    stored = width * pool.data.shape[-1] // pool.padded_size
    data = swizzled((plan.stages, TILE, stored), pool.data.dtype)
    if pool.scales is None:
        return [data]
    scales = plgpu.SMEM((plan.stages, *pool.scales.shape[2:]), jnp.float32)
    return [data, scales, swizzled((TILE, width), plan.dtype)]


@dataclasses.dataclass(frozen=True)
class Stream:
    """One head's pages, or a chunk of their columns. A chunk of q4_0 is its low codes, then its high ones."""

    pool: Pool  # of references
    head: jax.Array
    chunk: Any
    barriers: Any
    data: Any
    scales: Any = None
    expanded: Any = None

    def fetch(self, page: jax.Array, stage: jax.Array) -> None:
        stored, barrier = self.data.shape[-1], self.barriers.at[stage]
        source = self.pool.data.at[self.head, page, :, pl.ds(self.chunk * stored, stored)]
        plgpu.copy_gmem_to_smem(source, self.data.at[stage], barrier)
        if self.pool.scales is not None:
            plgpu.copy_gmem_to_smem(self.pool.scales.at[self.head, page], self.scales.at[stage], barrier)

    def take(self, stage: jax.Array, seen: tuple[jax.Array, jax.Array] | None = None) -> Any:
        """A page as 16-bit floats. Slots outside the range `seen` become zeros, as zero times NaN is NaN."""
        plgpu.barrier_wait(self.barriers.at[stage])
        page = self.data.at[stage] if self.scales is None else self._expand(stage)
        if seen is not None:

            @pl.when((seen[0] > 0) | (seen[1] < TILE - 1))
            def _() -> None:
                keep = (indices(0) >= seen[0]) & (indices(0) <= seen[1])
                for start in range(0, page.shape[1], TILE):
                    block = page.at[:, pl.ds(start, TILE)]
                    block[...] = jnp.where(keep, block[...], 0)
                plgpu.commit_smem()

        return page

    def _expand(self, stage: jax.Array) -> Any:
        stored = self.data.shape[-1]
        halves = self.expanded.shape[-1] // stored
        for start in range(0, stored, TILE):
            block = self.data.at[stage, :, pl.ds(start, TILE)]
            packed = plgpu.load(block, layout=MATRIX, optimized=False).astype(jnp.int32)
            for half, codes in enumerate([packed] if halves == 1 else [packed << 28 >> 28, packed >> 4]):
                group = (half * self.pool.data.shape[-1] + start) // GROUP + self.chunk * (stored // GROUP)
                left, right = (
                    across(plgpu.load(self.scales.at[stage, group + i], layout=COLUMN, optimized=False))
                    for i in range(2)
                )
                numbers = codes.astype(jnp.float32) * jnp.where(indices(1) < GROUP, left, right)
                self.expanded[:, pl.ds(half * stored + start, TILE)] = numbers.astype(self.expanded.dtype)
        plgpu.commit_smem()
        return self.expanded
