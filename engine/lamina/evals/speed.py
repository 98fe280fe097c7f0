"""Prefill and decode speed, through the public interface, on random ids."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator
from typing import Any, Literal

import jax
import numpy as np

from lamina.llm import LLM
from lamina.models.blueprint import byte_count
from lamina.models.experts import Experts
from lamina.models.module import find
from lamina.options import SpeedOptions
from lamina.runtime.budget import CPU_STEP_TOKENS
from lamina_ops.bandwidth import BandwidthMeter

SPARE_TOKENS = 128  # a page on any back end, which the scheduler keeps free for each running sequence


@dataclasses.dataclass(frozen=True)
class Case:
    test: Literal["prefill", "decode"]
    tokens: int  # for each sequence
    sequences: int = 1
    depth: int = 0  # tokens already in the cache

    @property
    def max_tokens(self) -> int:
        """Enough that the first sequence still runs when the last has made `tokens` after its prefill."""
        prefill_steps = math.ceil(self.sequences * (self.depth + 1) / (CPU_STEP_TOKENS / 2))
        return 1 if self.test == "prefill" else 1 + self.tokens + prefill_steps * (self.sequences > 1)

    @property
    def prompt_tokens(self) -> int:
        return self.depth + self.tokens if self.test == "prefill" else max(self.depth, 1)


@dataclasses.dataclass(frozen=True)
class Speed:
    case: Case
    rates: list[float]  # tokens a second over all sequences, for each repeat
    bandwidth: float | None = None  # bytes a second, measured between the repeats
    bandwidth_share: float | None = None

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def cases(options: SpeedOptions) -> list[Case]:
    decodes = itertools.product(options.output_tokens, options.sequences, options.depths)
    return [
        *(
            Case("prefill", tokens, 1, depth)
            for tokens in options.prompt_tokens
            for depth in options.depths
            if tokens
        ),
        *(Case("decode", tokens, sequences, depth) for tokens, sequences, depth in decodes if tokens),
    ]


def room_for(wanted: list[Case]) -> dict[str, Any]:
    """Load options under which no case waits for a seat or a page, and each step draws one token."""
    context = max((case.prompt_tokens + case.max_tokens + SPARE_TOKENS for case in wanted), default=1)
    sequences = max((case.sequences for case in wanted), default=1)
    room = {"context": context, "max_sequences": sequences, "cache_bytes": 2**62}
    return room | {"prefix_cache": True, "speculate": False}


def time_once(llm: LLM, case: Case, random: np.random.Generator) -> float:
    """Tokens a second. Prompts are new each time, so nothing that is timed comes from the prefix cache."""
    prompts = random.integers(len(llm.tokenizer), size=(case.sequences, case.prompt_tokens)).tolist()
    if case.test == "prefill" and case.depth:
        llm.generate(prompts[0][: case.depth], max_tokens=1)
    completions = llm.generate_batch(
        prompts, max_tokens=case.max_tokens, temperature=0, ignore_eos=True, progress=False
    )
    seconds = completions[-1].timings.token_seconds
    if case.test == "prefill":
        return case.tokens / seconds[0]
    return case.sequences * case.tokens / (seconds[case.tokens] - seconds[0])


def measure(llm: LLM, wanted: list[Case], repeats: int) -> Iterator[Speed]:
    random, meter = np.random.default_rng(0), BandwidthMeter(llm.backend)
    for case in wanted:
        time_once(llm, case, random)  # compiles
        if case.test == "prefill":
            yield Speed(case, [time_once(llm, case, random) for _ in range(repeats)])
            continue
        rates, bandwidths = zip(
            *((time_once(llm, case, random), meter.measure()) for _ in range(repeats)), strict=True
        )
        bandwidth, steps = statistics.median(bandwidths), statistics.median(rates) / case.sequences
        yield Speed(case, list(rates), bandwidth, steps * bytes_per_step(llm, case) / bandwidth)


def weight_bytes_read(llm: LLM, rows: int) -> float:
    """In a step of so many rows, on each device, if rows choose their experts evenly."""

    def held(tree: Any) -> int:
        return byte_count([leaf.addressable_shards[0].data for leaf in jax.tree.leaves(tree)])

    model = llm.model
    tables = None if model.output is None else model.embedding, getattr(model.prelude, "table", None)
    unchosen = sum(
        held(layer.mlps) * (1 - layer.active / layer.count) ** rows for layer in find(Experts, model)
    )
    return llm.budget.weight_bytes - held(tables) - unchosen


def bytes_per_step(llm: LLM, case: Case) -> float:
    cached = llm.budget.bytes_read_at(case.depth + case.tokens / 2)
    return weight_bytes_read(llm, case.sequences) + case.sequences * cached
