"""The input of one step."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from lamina.runtime.sampling import Sampling


class Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    sequence: int  # its row of the page table
    start: int  # the first token's slot
    tokens: Sequence[int]
    outputs: int = 1  # how many of the last tokens need logits
    shift: int = 0  # from a token's slot to its position


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MicroBatch:
    """Prefill and decode rows on one flat axis, with the padding last."""

    tokens: Int[Any, " tokens"]
    sequences: Int[Any, " tokens"]
    slots: Int[Any, " tokens"]  # where a row goes in the cache, which also masks its attention
    positions: Int[Any, "axes tokens"]  # for RoPE
    live: Int[Any, ""]
    page_tables: tuple[Int[Any, "sequences pages"], ...]  # one for each group of the cache
    outputs: Int[Any, " outputs"]  # the rows that need logits
    live_outputs: Int[Any, ""]
    sampling: Sampling = dataclasses.field(default_factory=Sampling)  # for each output
    embeddings: Float[ArrayLike, "tokens width"] | None = None  # read where a token is negative

    @classmethod
    def pack(
        cls,
        runs: Sequence[Run],
        page_table: Any,
        size: int | None = None,
        output_size: int | None = None,
        sampling: Sampling | None = None,
    ) -> "MicroBatch":
        """Lay runs end to end, padded to `size` rows and `output_size` outputs: by default, powers of two."""
        tokens: list[int] = []
        outputs: list[int] = []
        for run in runs:
            tokens.extend(run.tokens)
            outputs.extend(range(len(tokens) - run.outputs, len(tokens)))
        columns = [x for run in runs for x in (run.sequence, run.start, len(run.tokens), run.shift)]
        sequences, starts, counts, shifts = np.array(columns, np.int32).reshape(-1, 4).T
        slots = np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(len(tokens))
        rows = np.zeros((4, size or bucket(len(tokens))), np.int32)
        ids = np.maximum(np.array(tokens, np.int64), -1)
        rows[:, : len(tokens)] = ids, sequences.repeat(counts), slots, slots + shifts.repeat(counts)
        wanted = np.zeros(output_size or bucket(len(outputs)), np.int32)
        wanted[: len(outputs)] = outputs
        live, live_outputs, table = (np.asarray(x, np.int32) for x in (len(tokens), len(outputs), page_table))
        return cls(
            rows[0], rows[1], rows[2], rows[3:], live, (table,), wanted, live_outputs, sampling or Sampling()
        )


def bucket(count: int) -> int:
    """The smallest power of two that holds `count`."""
    return 1 << max(count - 1, 0).bit_length()
