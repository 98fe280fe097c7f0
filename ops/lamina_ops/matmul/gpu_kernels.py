"""The Mosaic GPU kernel. It computes `weights @ x.T`, since only the left operand can come from registers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from lamina_ops.backend import Backend
from lamina_ops.matmul.gpu_registers import TILE, Registers, plgpu
from lamina_ops.matmul.gpu_tiles import PADDED_TILE, Plan
from lamina_ops.matmul.gpu_weights import RUN, Block, operand_type

SumOfSteps = Callable[[Any, Any], jax.Array]


def products(
    backend: Backend,
    plan: Plan,
    x: jax.Array,
    scales: jax.Array,
    words: jax.Array,
    live: jax.Array,
    choices: jax.Array | None,
) -> jax.Array:
    """float32[parts, rows, outputs], from x in whole tiles and a stack's words.

    Each row is multiplied by its scale. `choices` has a matrix for each tile of rows, unless there is only
    one. Tiles from row `live` on are left undefined.
    """
    rows, hopper = plan.tiles.rows, backend.implementation == "gpu-wgmma"
    registers, row_tiles = Registers(operand_type(plan.format), backend.interpret), len(x) // rows

    def quantized_matmul(x: Any, scales: Any, words: Any, live: Any, choices: Any, out: Any, *scratch: Any) -> None:
        row_tile, part, block, warpgroup = map(jax.lax.axis_index, ("rows", "part", "outputs", "warpgroup"))
        own_rows, first_tile = pl.ds(row_tile * rows, rows), block * plan.warpgroups

        # Reading `live` would delay the first copy, which a single tile of rows cannot afford.
        @pl.when(row_tile * rows < live[0] if row_tiles > 1 or choices else True)
        def _() -> None:
            first = part * plan.split_steps
            last = jnp.minimum(first + plan.split_steps, plan.steps) if plan.parts > 1 else plan.steps
            matrix = words.at[choices[0][row_tile] if choices else 0]
            work = _Work(plan, registers, x, own_rows, matrix, first_tile, first, last)
            total = work.total(_with_wgmma(work, *scratch) if hopper else _with_mma(work))
            scale = plgpu.load(scales.at[own_rows], layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
            total *= plgpu.layout_cast(jax.lax.broadcast_in_dim(scale, total.shape, (1,)), plgpu.Layout.WGMMA)
            own_out = out.at[part, own_rows, pl.ds((first_tile + warpgroup) * TILE, TILE)]
            own_out.transpose((1, 0))[...] = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)

    kernel = plgpu.kernel(
        quantized_matmul,
        out_type=jax.ShapeDtypeStruct((plan.parts, len(x), plan.outputs * TILE), jnp.float32),
        scratch_types=_wgmma_scratch(plan) if hopper else (),
        grid=(row_tiles, plan.parts, plan.outputs // plan.warpgroups),
        grid_names=("rows", "part", "outputs"),
        num_threads=plan.warpgroups,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if backend.interpret else None,
    )
    if not hopper:  # so that the loads of one operand are contiguous
        x = x.reshape(len(x), -1, RUN).swapaxes(0, 1)
    words = words.reshape(-1, plan.outputs, plan.length * plan.format.words, TILE)
    return kernel(x, scales, words, live.reshape(1), () if choices is None else (choices,))


@dataclasses.dataclass(frozen=True)
class _Work:
    """A block of threads' share: some rows of x, some tiles of a matrix, and steps `first` to `last`."""

    plan: Plan
    registers: Registers
    x: Any
    rows: Any
    matrix: Any
    tile: Any
    first: Any
    last: Any

    def zeros(self) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros((TILE, self.plan.tiles.rows), jnp.float32), plgpu.Layout.WGMMA)

    def total(self, sum_of_steps: SumOfSteps) -> jax.Array:
        """Splits are summed apart even within one block, so that the bits are the same either way."""
        plan = self.plan
        if plan.parts == plan.splits:
            return sum_of_steps(self.first, self.last)

        def add_split(split: Any, total: jax.Array) -> jax.Array:
            first = split * plan.split_steps
            return total + sum_of_steps(first, jnp.minimum(first + plan.split_steps, plan.steps))

        return jax.lax.fori_loop(0, plan.splits, add_split, self.zeros())

    def operands(self, words: Any, columns: int, layout: Any) -> Iterator[jax.Array]:
        """A step's weights, some columns at a time, each expanded only when it is asked for."""
        format, pairs = self.plan.format, []
        for index in range(self.plan.step):
            block = Block(words, index * format.words, format, self.registers)
            for run in range(format.columns // RUN):
                pairs += block.run(run)
                if len(pairs) == 2 * columns // RUN:
                    yield self.registers.operand(pairs, layout)
                    pairs = []


def _wgmma_columns(plan: Plan) -> int:
    return math.gcd(plan.columns, 64)


def _wgmma_scratch(plan: Plan) -> list[Any]:
    columns, stages = _wgmma_columns(plan), plan.stages
    swizzled = plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(2 * columns)
    return [
        plgpu.SMEM((stages, plan.tiles.rows, plan.columns), operand_type(plan.format), transforms=swizzled),
        plgpu.SMEM((stages, plan.warpgroups, plan.copied_words, PADDED_TILE), jnp.uint32),
        plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        plgpu.Barrier(num_arrivals=plan.warpgroups, num_barriers=stages),
    ]


def _with_wgmma(work: _Work, xs: Any, words: Any, filled: Any, emptied: Any) -> SumOfSteps:
    """The first warpgroup keeps a ring of stages full through TMA."""
    plan, warpgroup, columns = work.plan, jax.lax.axis_index("warpgroup"), _wgmma_columns(work.plan)

    def stage_of(step: Any) -> Any:
        return jax.lax.rem(step - work.first, plan.stages)

    def fetch(step: Any) -> None:
        stage, tiles = stage_of(step), pl.ds(work.tile, plan.warpgroups)
        # TMA pads the rows with zeros, as they lie outside the array. Pallas allows that of a traced start.
        source = work.matrix.at[tiles, pl.ds(step * plan.words, plan.copied_words), pl.ds(0 * step, PADDED_TILE)]
        plgpu.copy_gmem_to_smem(source, words.at[stage], filled.at[stage])
        source = work.x.at[work.rows, pl.ds(step * plan.columns, plan.columns)]
        plgpu.copy_gmem_to_smem(source, xs.at[stage], filled.at[stage])

    def multiply(sums: Any, step: Any) -> None:
        stage = stage_of(step)
        plgpu.barrier_wait(filled.at[stage])
        own_words = words.at[stage, warpgroup, :, :TILE]
        for index, weights in enumerate(work.operands(own_words, columns, plgpu.Layout.WGMMA)):
            plgpu.wgmma(sums, weights, xs.at[stage, :, pl.ds(index * columns, columns)].transpose((1, 0)))
            plgpu.wgmma_wait(1)  # the next weights are expanded meanwhile
        plgpu.wgmma_wait(0)

        @pl.when(step + plan.stages < work.last)
        def _() -> None:
            plgpu.commit_smem()  # orders the loads above before TMA's writes
            plgpu.barrier_arrive(emptied.at[stage])

            @pl.when(warpgroup == 0)
            def _() -> None:
                plgpu.barrier_wait(emptied.at[stage])
                fetch(step + plan.stages)

    def sum_of_steps(first: Any, last: Any) -> jax.Array:
        def accumulate(sums: Any) -> jax.Array:
            pl.loop(first, last)(functools.partial(multiply, sums))
            return sums[...]

        return pl.run_scoped(accumulate, plgpu.ACC((TILE, plan.tiles.rows), jnp.float32))

    @pl.when(warpgroup == 0)
    def _() -> None:
        pl.loop(work.first, jnp.minimum(work.first + plan.stages, work.last))(fetch)

    return sum_of_steps


def _with_mma(work: _Work) -> SumOfSteps:
    """Loads go straight to registers: Pallas has no asynchronous copy that works on all of these cards."""
    plan, dtype = work.plan, work.registers.dtype
    tile = work.matrix.at[work.tile + jax.lax.axis_index("warpgroup")]

    def multiply(step: Any, sums: jax.Array) -> jax.Array:
        words = tile.at[pl.ds(step * plan.words, plan.words)]
        for index, weights in enumerate(work.operands(words, RUN, plgpu.Layout.MMA_LHS(dtype))):
            source = work.x.at[step * (plan.columns // RUN) + index, work.rows].transpose((1, 0))
            x = plgpu.load(source, layout=plgpu.Layout.MMA_RHS(dtype), optimized=False)
            sums = work.registers.mma(sums, weights, x)
        return sums

    return lambda first, last: jax.lax.fori_loop(first, last, multiply, work.zeros())
