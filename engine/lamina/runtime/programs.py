"""The step as the engine runs it: on every replica at once, chained to the step before it on the device."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

from lamina.models.decoder import Cache, Decoder
from lamina.models.sharding import DATA, TENSOR
from lamina.runtime.batch import MicroBatch
from lamina.runtime.budget import Budget
from lamina.runtime.compiler import Compiler
from lamina.runtime.request import PENDING
from lamina.runtime.sampling import Sampling, sample
from lamina.runtime.step import Outputs, step

Leaves = list[jax.Array]
CACHE_SPEC = P(TENSOR, DATA)  # heads, then pages: each place on the data axis has a pool of its own
Work = tuple[MicroBatch, Any]  # one replica's batch, and the keys of its outputs


class Redraw(NamedTuple):
    """One replica's outputs that need more than a plain sampler."""

    sampling: Sampling
    keys: Any
    chosen: Any  # for each output
    live: Any


class Programs:
    """Holds the cache, as a flat list. Outputs have a first axis of replicas."""

    def __init__(self, weights: Decoder, budget: Budget) -> None:
        self.compiler, self._budget = Compiler(weights), budget
        self.replicas = self.compiler.mesh.shape[DATA] if self.compiler.mesh else 1
        self._cache: Leaves | None = None
        self._drawn: Any = None  # by the last step
        self._no_embeddings: dict[int, jax.Array] = {}
        self._make_state()

    @property
    def cache(self) -> Leaves:
        return self._cache or self._make_state()

    @cache.setter
    def cache(self, leaves: Leaves) -> None:
        self._cache = leaves

    def is_compiled(self, tokens: int, outputs: int) -> bool:
        return self.compiler.has(("step", tokens, outputs))

    def reset(self) -> None:
        """The next step starts with an empty cache."""
        self._cache = None

    def wait(self) -> None:
        """Until no step runs. A step's error is left to whoever reads its outputs."""
        with contextlib.suppress(RuntimeError):
            jax.block_until_ready(self._cache)

    def run(self, work: Sequence[Work], embeddings: np.ndarray | None = None) -> Outputs:
        example, state = work[0], (CACHE_SPEC, P(DATA))
        size, output_size = len(example[0].tokens), len(example[0].outputs)
        outputs, (self._cache, self._drawn) = self.compiler.call(
            ("step", size, output_size),
            functools.partial(_chained_step, example),
            ((state, P(), P()), (Outputs._make([P(), P(), P(DATA), None]), state)),
            (self.cache, self._drawn),
            _pack(work),
            self._zeros(size) if embeddings is None else embeddings,
        )
        return outputs

    def redraw(self, outputs: Outputs, work: Sequence[Redraw]) -> Outputs:
        """Draw some of the last step's tokens again."""
        (tokens, logprobs, details), self._drawn = self.compiler.call(
            ("redraw", len(work[0].chosen)),
            functools.partial(_redraw, work[0]),
            ((P(DATA), P(), P(DATA), P()), (P(), P(DATA))),
            self._drawn, outputs.logprobs, outputs.logits, _pack(work),
        )  # fmt: skip
        return Outputs(tokens, logprobs, outputs.logits, details)

    def _make_state(self) -> Leaves:
        weights, budget = self.compiler.weights, self._budget

        def empty(weights: Decoder) -> tuple[Leaves, jax.Array]:
            return jax.tree.leaves(weights.empty_cache(budget.pages)), jnp.zeros(
                budget.step_outputs, jnp.int32
            )

        make = jax.jit(weights.sharding.run(empty, (), (CACHE_SPEC, P(DATA)))) if weights.sharding else empty
        self._cache, self._drawn = make(weights)
        return self.cache

    def _zeros(self, size: int) -> jax.Array:
        """Embeddings for a step that has none. They are always an argument, so that it is one program."""
        if size not in self._no_embeddings:
            mesh, shape = self.compiler.mesh, (self.replicas, size, self._budget.width)
            home = jax.NamedSharding(mesh, P()) if mesh else self.compiler.devices[0]
            self._no_embeddings[size] = jax.device_put(np.zeros(shape, np.float32), home)
        return self._no_embeddings[size]


def on_host(array: jax.Array) -> np.ndarray:
    return np.asarray(
        array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True)
    )


def as_cache(weights: Decoder, leaves: Leaves) -> Cache:
    return jax.tree.unflatten(jax.tree.structure(jax.eval_shape(lambda: weights.empty_cache(1))), leaves)


def own_row(array: jax.Array) -> jax.Array:
    """Of an array that has one for each replica."""
    return array[jax.lax.axis_index(DATA) if len(array) > 1 else 0]


def _from_all(tree: Any, replicas: int) -> Any:
    return jax.tree.map(lambda x: jax.lax.all_gather(x, DATA) if replicas > 1 else x[None], tree)


def _pack(work: Sequence[Any]) -> np.ndarray:
    """All of a program's inputs in one array, since each array is a transfer of its own."""
    data = bytearray().join([leaf.tobytes() for leaf in jax.tree.leaves(work)])
    return np.frombuffer(data, np.int32).reshape(len(work), -1)


def _unpack(packed: jax.Array, example: Any) -> Any:
    parts = iter(jnp.split(own_row(packed), np.cumsum([leaf.size for leaf in jax.tree.leaves(example)])[:-1]))
    return jax.tree.map(lambda leaf: next(parts).view(leaf.dtype).reshape(leaf.shape), example)


def _chained_step(
    example: Work, weights: Decoder, state: tuple[Leaves, jax.Array], packed: jax.Array, embeddings: jax.Array
) -> tuple[Outputs, tuple[Leaves, jax.Array]]:
    (leaves, drawn), (batch, keys) = state, _unpack(packed, example)
    tokens = jnp.where(
        batch.tokens >= PENDING, drawn.at[batch.tokens - PENDING].get(mode="clip"), batch.tokens
    )
    batch = dataclasses.replace(batch, tokens=tokens, embeddings=own_row(embeddings))
    outputs, cache = step(weights, as_cache(weights, leaves), batch, keys)
    state = jax.tree.leaves(cache), drawn.at[: len(outputs.tokens)].set(outputs.tokens)
    tokens, logprobs = _from_all(outputs[:2], len(packed))
    return Outputs(tokens, logprobs, outputs.logits[None]), state


def _redraw(
    example: Redraw,
    weights: Decoder,
    drawn: jax.Array,
    before: jax.Array,
    logits: jax.Array,
    packed: jax.Array,
) -> tuple[Any, jax.Array]:
    sampling, keys, chosen, live = _unpack(packed, example)
    tokens, logprobs, details = sample(logits[0], sampling, keys, weights.backend, live)
    tokens = jnp.where(chosen, tokens, drawn[: len(tokens)])
    logprobs = jnp.where(chosen, logprobs, own_row(before))
    return _from_all((tokens, logprobs, details), len(packed)), drawn.at[: len(tokens)].set(tokens)
