"""Two models' distributions over one chunk, a block of positions at a time. Imports JAX."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lamina.batch import Batch
from lamina.evals.data.llama_cpp import BaseFile
from lamina.evals.tasks.spans import Span
from lamina.llm import LLM

BLOCK_ROWS = 256  # so that memory does not grow with the context
FLOOR = -16  # in a base file, what is less likely has been rounded up, and llama.cpp leaves it out


class Comparison(NamedTuple):
    """Each has a value for each position."""

    kl: Any
    loss: Any
    base_loss: Any
    same_top: Any


def compare(llm: LLM, span: Span, base: LLM | tuple[BaseFile, int]) -> Comparison:
    """The base is a model, or a file and its chunk."""
    (ids, start), blocks = span, []
    models = [llm, base] if isinstance(base, LLM) and base is not llm else [llm]
    try:
        for model in models:
            model.sequences.remove(0)
            model.decode(Batch().extend(ids[: start - 1], logits=False))
        for first in range(start, len(ids), BLOCK_ROWS):
            targets = np.array(ids[first : first + BLOCK_ROWS], np.int32)
            batch = Batch().extend(ids[first - 1 : first - 1 + len(targets)], logits=True)
            logits = [model.decode(batch) for model in models]
            if not isinstance(base, LLM):
                logits.append(base[0].logprobs(base[1], range(first - start, first - start + len(targets))))
            blocks.append(jax.device_get(_reduce(logits[0], logits[-1], targets, isinstance(base, LLM))))
    finally:
        for model in models:
            model.sequences.remove(0)
    return Comparison(*(np.concatenate(parts, dtype=np.float64) for parts in zip(*blocks, strict=True)))


@functools.partial(jax.jit, static_argnums=3)
def _reduce(logits: jax.Array, base: jax.Array, targets: jax.Array, is_live: bool) -> Comparison:
    """A live base gives logits, and a file log-probabilities."""
    ours, theirs = jax.nn.log_softmax(logits), jax.nn.log_softmax(base) if is_live else base
    kl = jnp.sum(jnp.exp(theirs) * (theirs - ours), axis=1, where=None if is_live else theirs > FLOOR)
    rows = jnp.arange(len(targets))
    return Comparison(kl, -ours[rows, targets], -theirs[rows, targets], logits.argmax(1) == base.argmax(1))
