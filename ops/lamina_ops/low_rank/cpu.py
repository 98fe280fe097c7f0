"""Low-rank updates on the CPU. A row pays only for the groups that it uses."""

import jax

from lamina_ops.native.code import LANES, Code, Pointer, Value
from lamina_ops.native.launch import Cpu, Input, Output, Size
from lamina_ops.native.rows import pad_to, row_job


def _is_used(scale: Value) -> Value:
    """NaN counts, so that it shows in the result. `differs` is false for it."""
    return scale.equals(0.0) ^ 1


def _shrink(
    code: Code, row: Value, *, x: Pointer, factors: Pointer, scales: Pointer, out: Pointer, groups: Value,
    width: Value, size: int,
) -> None:  # fmt: skip
    for group in code.range(0, groups):
        place, sums = row * groups + group, [code.variable(code.full(0.0)) for _ in range(size)]
        with code.when(_is_used(scales[place])):
            for at in code.range(0, width, LANES):
                values = x.load(row * width + at)
                for rank, total in enumerate(sums):
                    total.value = code.fma(
                        values, factors.load((group * size + rank) * width + at), total.value
                    )
        for rank, total in enumerate(sums):
            out[place * size + rank] = total.value.sum()


def shrink(cpu: Cpu, live: jax.Array, x: jax.Array, factors: jax.Array, scales: jax.Array) -> jax.Array:
    (groups, size, _), padded = factors.shape, pad_to(x)
    out = Output((len(x), groups, size))
    job = row_job(
        _shrink, x.shape, Input(live), x=Input(padded), factors=Input(pad_to(factors)), scales=Input(scales),
        out=out, groups=Size(groups), width=Size(padded.shape[1]), size=size,
    )  # fmt: skip
    return cpu.launch([[job]], [out])[0]


def _expand(
    code: Code, row: Value, *, y: Pointer, weights: Pointer, factors: Pointer, scales: Pointer, groups: Value,
    width: Value, size: int,
) -> None:  # fmt: skip
    for group in code.range(0, groups):
        place = row * groups + group
        with code.when(_is_used(scales[place])):
            scaled = [(weights[place * size + rank] * scales[place]).splat() for rank in range(size)]
            for at in code.range(0, width, LANES):
                total = code.full(0.0)
                for rank, weight in enumerate(scaled):
                    total = code.fma(weight, factors.load((group * size + rank) * width + at), total)
                y[row * width + at] = y.load(row * width + at) + total


def expand(
    cpu: Cpu, live: jax.Array, y: jax.Array, weights: jax.Array, factors: jax.Array, scales: jax.Array
) -> jax.Array:
    (groups, size, _), out = factors.shape, Output.in_place(pad_to(y))
    job = row_job(
        _expand, y.shape, Input(live), y=out, weights=Input(weights), factors=Input(pad_to(factors)),
        scales=Input(scales), groups=Size(groups), width=Size(out.shape[1]), size=size,
    )  # fmt: skip
    return cpu.launch([[job]], [out])[0][:, : y.shape[1]]
