"""What the host could do at best, for a rate to be a share of."""

import math
import time

import jax
import numpy as np

import lamina
from lamina.evals import speed
from lamina.models.experts import Experts
from lamina.models.module import find
from lamina_ops import Backend, QuantizedMatrix
from lamina_ops.bandwidth import BandwidthMeter
from lamina_ops.native.code import I32, LANES, Code, Pointer, Value
from lamina_ops.native.instructions import InstructionSet
from lamina_ops.native.launch import Input, Job, Output

TURNS, TASKS = 1 << 18, 256


def _multiply(code: Code, task: Value, *, words: Pointer, out: Pointer, isa: InstructionSet) -> None:
    """Independent chains of the instruction that multiplies bytes, with nothing else to do."""
    weights = words.load()
    start = isa.dot_step(isa.start(weights), weights, weights, False)
    chains = [code.variable(start + index) for index in range(_chains(isa))]
    for _ in code.range(0, TURNS):
        for chain in chains:
            chain.value = isa.dot_step(chain.value, weights, words.disguised().load(), False)
    out[task] = sum(chain.value.view(I32) for chain in chains).sum()


def _chains(isa: InstructionSet) -> int:
    return 16 if isa.vectors > 1 else 6


def int8_peak(backend: Backend) -> float:
    """Products a second. With AVX2 that is into int16, which 8-bit weights would overflow."""

    @jax.jit
    def multiply(words: jax.Array) -> jax.Array:
        out = Output((TASKS,), np.int32)
        job = Job(_multiply, TASKS, words=Input(words), out=out, isa=backend.cpu.isa)
        return backend.cpu.launch([[job]], [out])[0]

    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        multiply(np.ones(LANES, np.int32)).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return TASKS * TURNS * _chains(backend.cpu.isa) * 4 * LANES / min(seconds)


class Limits:
    def __init__(self, backend: Backend) -> None:
        self.meter, self.peak = BandwidthMeter(backend), int8_peak(backend)

    def share(self, llm: lamina.LLM, case: speed.Case, rate: float) -> str:
        """Of the limit that is nearer. Attention's products are not counted."""
        decodes = case.test == "decode"
        arithmetic = rate * _products(llm.model, with_output=decodes) / self.peak
        read = (
            rate / case.sequences * speed.bytes_per_step(llm, case) / self.meter.measure() if decodes else 0
        )
        return f"{read:.0%} of bandwidth" if read > arithmetic else f"{arithmetic:.0%} of int8 peak"


def _products(model: object, with_output: bool) -> float:
    def count(tree: object) -> int:
        return sum(math.prod((*m.words.shape[:-4], *m.shape)) for m in find(QuantizedMatrix, tree))

    unchosen = sum(count(layer.mlps) * (1 - layer.active / layer.count) for layer in find(Experts, model))
    return count(model.blocks) - unchosen + with_output * count(model.embedding)
