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
        cls, runs: Sequence[Run], page_table: Any, size: int | None = None, output_size: int | None = None
    ) -> "MicroBatch":
        """Lay runs end to end, padded to `size` rows and `output_size` outputs: by default, powers of two."""
        count, wanted = sum(len(run.tokens) for run in runs), sum(run.outputs for run in runs)
        tokens, sequences, slots = np.zeros((3, size or bucket(count)), np.int32)
        outputs, row, output = np.zeros(output_size or bucket(wanted), np.int32), 0, 0
        for run in runs:
            end = row + len(run.tokens)
            tokens[row:end], sequences[row:end] = run.tokens, run.sequence
            slots[row:end] = range(run.start, run.start + len(run.tokens))
            outputs[output : output + run.outputs] = range(end - run.outputs, end)
            row, output = end, output + run.outputs
        live, live_outputs, table = (np.array(x, np.int32) for x in (count, wanted, page_table))
        return cls(tokens, sequences, slots, slots[None], live, (table,), outputs, live_outputs)


def bucket(count: int) -> int:
    """The smallest power of two that holds `count`."""
    return 1 << max(count - 1, 0).bit_length()
