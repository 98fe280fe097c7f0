"""The row-wise ops on the CPU."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from lamina_ops.native.code import F32, I32, LANES, Code, Pointer, Value
from lamina_ops.native.functions import LOG2_E, exp2
from lamina_ops.native.launch import Cpu, Input, Output, Size
from lamina_ops.native.rows import pad_to, row_job

CHAINS = 4  # independent sums, as one would wait on each addition
STRIDE = CHAINS * LANES


def _fold(width: Value, start: Value, term: Callable[[Value], Value], combine: Callable[..., Any]) -> Value:
    """Combine `term(offset)` over a row whose width is a multiple of STRIDE."""
    chains = [width.code.variable(start) for _ in range(CHAINS)]
    for offset in width.code.range(0, width, STRIDE):
        for index, chain in enumerate(chains):
            chain.value = combine(term(offset + index * LANES), chain.value)
    return functools.reduce(combine, [chain.value for chain in chains]).reduce(combine)


def _sum(width: Value, term: Callable[[Value], Value]) -> Value:
    return _fold(width, width.code.full(0.0), term, operator.add)


def _normalize(
    code: Code,
    row: Value,
    *,
    x: Pointer,
    weight: Pointer,
    out: Pointer,
    width: Value,
    count: Value,
    epsilon: Value,
) -> None:
    x, out = x + row * width, out + row * width
    mean_square = _sum(width, lambda at: x.load(at) * x.load(at)) / count
    factor = 1.0 / code.call("llvm.sqrt.f32", F32, mean_square + epsilon)
    for at in code.range(0, width, LANES):
        out[at] = x.load(at) * factor * weight.load(at)


def rms_norm(cpu: Cpu, live: jax.Array, x: jax.Array, weight: jax.Array, *, epsilon: float) -> jax.Array:
    padded = pad_to(x, STRIDE)
    out = Output(padded.shape)
    job = row_job(
        _normalize, x.shape, Input(live), x=Input(padded), weight=Input(pad_to(weight, STRIDE)), out=out,
        width=Size(padded.shape[1]), count=float(x.shape[1]), epsilon=float(epsilon),
    )  # fmt: skip
    return cpu.launch([[job]], [out])[0][:, : x.shape[1]]


def _gate(code: Code, row: Value, *, gate: Pointer, up: Pointer, out: Pointer, width: Value) -> None:
    for at in code.range(row * width, (row + 1) * width, LANES):
        out[at] = gate.load(at) / (exp2(gate.load(at) * -LOG2_E) + 1.0) * up.load(at)


def swiglu(cpu: Cpu, live: jax.Array, gate: jax.Array, up: jax.Array) -> jax.Array:
    out = Output.in_place(pad_to(gate))
    job = row_job(
        _gate, gate.shape, Input(live), gate=out, up=Input(pad_to(up)), out=out, width=Size(out.shape[1])
    )
    return cpu.launch([[job]], [out])[0][:, : gate.shape[1]]


def _rotate(
    code: Code, row: Value, *, x: Pointer, out: Pointer, cos: Pointer, sin: Pointer, heads: Value, size: Value
) -> None:
    for at in code.range(0, size, LANES):
        cosines, sines = cos.load(row * size + at), sin.load(row * size + at)
        for head in code.range(row * heads, (row + 1) * heads):
            value = x.load(head * size + at)
            out[head * size + at] = code.fma(
                value, cosines, value.shuffle([i ^ 1 for i in range(LANES)]) * sines
            )


def rotate(
    cpu: Cpu, live: jax.Array, xs: tuple[jax.Array, ...], cos: jax.Array, sin: jax.Array
) -> tuple[jax.Array, ...]:
    outs, count = [Output(pad_to(x).shape) for x in xs], Input(live)
    tables = {"cos": Input(pad_to(cos)), "sin": Input(pad_to(sin)), "size": Size(outs[0].shape[2])}
    jobs = [
        row_job(_rotate, out.shape, count, x=Input(pad_to(x)), out=out, heads=Size(x.shape[1]), **tables)
        for x, out in zip(xs, outs, strict=True)
    ]
    return tuple(result[..., : cos.shape[1]] for result in cpu.launch([jobs], outs))


def _summarize(
    code: Code, row: Value, *, logits: Pointer, best: Pointer, log_total: Pointer, width: Value
) -> None:
    logits = logits + row * width
    peak = _fold(width, code.full(-math.inf), logits.load, code.maximum)

    def index_if_peak(at: Value) -> Value:
        return code.where(
            logits.load(at) < peak, width.to(I32), code.constant(range(LANES), I32) + at.to(I32)
        )

    best[row] = _fold(width, width.to(I32).splat(), index_if_peak, code.minimum)
    total = _sum(width, lambda at: exp2((logits.load(at) - peak) * LOG2_E))
    log_total[row] = peak + code.call("llvm.log.f32", F32, total)


def softmax_summary(cpu: Cpu, live: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    padded = pad_to(logits, STRIDE, -math.inf)
    best, log_total = Output(logits.shape[:1], jnp.int32), Output(logits.shape[:1])
    job = row_job(
        _summarize, logits.shape, Input(live),
        logits=Input(padded), best=best, log_total=log_total, width=Size(padded.shape[1]),
    )  # fmt: skip
    index, value = cpu.launch([[job]], [best, log_total])
    return index, value
