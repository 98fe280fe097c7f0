"""One request's side of sampling, on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lamina.options.sampling import SamplingOptions
from lamina.runtime.sampling.draw import Sampling, request_key
from lamina.text import Tokenizer

ROW_SIZE = 5


class Sampler:
    """It has no state of its own, so that a request can back up or resume from its tokens and surprises."""

    def __init__(self, options: SamplingOptions, prompt_ids: Sequence[int], tokenizer: Tokenizer) -> None:
        self.is_plain = True  # it needs nothing from the host between steps, and returns no `Details`
        key = request_key(options.seed or 0, prompt_ids, options.sample_index).view(np.int32)
        floats = np.array([options.temperature, options.top_p], np.float32).view(np.int32)
        self.row = np.array([*key, *floats, options.top_k], np.int32)  # all zeros is greedy


class Turn(NamedTuple):
    """What the host knows when one row is to be drawn."""

    sampler: Sampler
    tokens: Sequence[int]  # what the model sees: the prompt, then the output so far
    draws: int  # how many tokens have been generated
    surprises: Sequence[float]  # one for each of them
    mask: np.ndarray | None = None  # uint32, with bit `id % 32` of word `id // 32` set if `id` is allowed
    target: int = -1


def plain_sampling(rows: np.ndarray, draws: np.ndarray, targets: np.ndarray) -> tuple[Sampling, np.ndarray]:
    """The settings and keys of plain samplers, from their rows."""
    temperature, top_p = rows[:, 2:4].view(np.float32).T
    return Sampling(temperature, rows[:, 4], top_p, draws, targets), rows[:, :2].view(np.uint32)


def full_sampling(
    turns: Sequence[Turn], size: int, vocabulary_size: int, context: int
) -> tuple[Sampling, np.ndarray]:
    """The settings and keys of any samplers, padded to `size`. Shapes depend on the last three alone."""
    rows, draws, targets = np.zeros((size, ROW_SIZE), np.int32), *np.zeros((2, size), np.int32)
    for index, turn in enumerate(turns):
        rows[index], draws[index], targets[index] = turn.sampler.row, turn.draws, turn.target
    return plain_sampling(rows, draws, targets)
