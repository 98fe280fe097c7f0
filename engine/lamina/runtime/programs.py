"""The step as the engine runs it: on every replica at once, chained to the step before it on the device."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

from lamina.models.decoder import Cache, Decoder
from lamina.models.overlay import Overlay
from lamina.models.sharding import DATA, TENSOR
from lamina.runtime.budget import Budget
from lamina.runtime.compiler import Compiler
from lamina.runtime.plan import Plan, unpacked
from lamina.runtime.request import PENDING
from lamina.runtime.sampling import Sampling, sample
from lamina.runtime.selection import Loaded, Selection, Shelf, Use
from lamina.runtime.step import Outputs, step
from lamina_ops import Backend
from lamina_ops.native.zeros import untouched_zeros

Leaves = list[jax.Array]
CACHE_SPEC = P(TENSOR, DATA)  # each place on the data axis has pools of its own
STATE_SPECS = (CACHE_SPEC, P(DATA))
STEP_SPECS = (STATE_SPECS, P(), P(), P()), (Outputs._make([P(), P(), P(DATA), None]), STATE_SPECS)
REDRAW_SPECS = (P(DATA), P(), P(DATA), P()), (P(), P(DATA))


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
        self._table_columns = budget.table_columns
        self._cache: Leaves | None = None
        self._drawn: Any = None  # by the last step
        self._no_embeddings: dict[int, jax.Array] = {}
        self._kept: list[Loaded] = []
        self._shelf: Shelf | None = None
        mesh = self.compiler.mesh
        self._everywhere = jax.NamedSharding(mesh, P()) if mesh else self.compiler.devices[0]
        self._make_state()

    @property
    def cache(self) -> Leaves:
        return self._make_state() if self._cache is None else self._cache

    @cache.setter
    def cache(self, leaves: Leaves) -> None:
        self._cache = leaves

    @property
    def kept(self) -> Selection:
        """Every named adapter, at a scale that changes nothing."""
        return Selection(Use(loaded, 0.0, range(0)) for loaded in self._kept)

    def keep(self, named: list[Loaded]) -> None:
        """These are always shelved together, so that any choice among them runs one program."""
        self._kept, self._shelf = named, None

    def drop_unnamed(self) -> None:
        """Or requests by name would go on using a larger shelf, for which `warm_up` compiled nothing."""
        if self._shelf and not self._shelf.holds_only(self._kept):
            self._shelf = None

    def shelf_for(self, plans: Sequence[Plan], later: Iterable[Selection] = ()) -> Shelf | None:
        """None if no row has an adapter. A new shelf also gets what `later` steps are known to need."""
        if not (needed := [selection for plan in plans for selection in plan.adapters.values()]):
            return None
        if not self._shelf or not self._shelf.holds(needed):
            self._shelf = None  # to free its memory first
            loaded = [use.loaded for selection in (self.kept, *needed, *later) for use in selection.uses]
            self._shelf = Shelf(loaded, len(self.compiler.weights.blocks), self._everywhere)
        return self._shelf

    def is_compiled(self, sizes: tuple[int, int], shelf: Shelf | None) -> bool:
        return self.compiler.has(("step", *sizes, shelf and shelf.layout))

    def can_redraw(self, outputs: int) -> bool:
        return self.compiler.has(("redraw", outputs))

    def reset(self) -> None:
        """The next step starts with an empty cache."""
        self._cache = None

    def wait(self) -> None:
        """Until no step runs. A step's error is left to whoever reads its outputs."""
        with contextlib.suppress(RuntimeError):
            jax.block_until_ready(self._cache)

    def run(
        self, plans: Sequence[Plan], page_tables: Sequence[np.ndarray], sizes: tuple[int, int]
    ) -> Outputs:
        """A plan and a table for each replica."""
        packed = b"".join(
            [plan.packed(table, *sizes) for plan, table in zip(plans, page_tables, strict=True)]
        )
        shelf, selections = self.shelf_for(plans), [plan.adapters for plan in plans]
        outputs, (self._cache, self._drawn) = self.compiler.call(
            ("step", *sizes, shelf and shelf.layout),
            functools.partial(_chained_step, (*sizes, self._table_columns), shelf and shelf.structure),
            STEP_SPECS,
            (self.cache, self._drawn),
            np.ndarray((len(plans), len(packed) // 4 // len(plans)), np.int32, packed),
            self._embeddings(plans, sizes[0]),
            shelf and (shelf.leaves, shelf.scales(selections, len(page_tables[0]))),
        )
        return outputs

    def redraw(self, outputs: Outputs, work: Sequence[Redraw]) -> Outputs:
        """Draw some of the last step's tokens again."""
        (tokens, logprobs, details), self._drawn = self.compiler.call(
            ("redraw", len(work[0].chosen)),
            functools.partial(_redraw, work[0], self.compiler.weights.backend),
            REDRAW_SPECS,
            self._drawn, outputs.logprobs, outputs.logits, _pack(work), with_weights=False,
        )  # fmt: skip
        return Outputs(tokens, logprobs, outputs.logits, details)

    def _make_state(self) -> Leaves:
        weights, budget = self.compiler.weights, self._budget

        def empty(weights: Decoder) -> tuple[Leaves, jax.Array]:
            cache = weights.empty_cache([room.pages for room in budget.rooms])
            return jax.tree.leaves(cache), jnp.zeros(budget.step_outputs, jnp.int32)

        if weights.sharding:
            self._cache, self._drawn = jax.jit(weights.sharding.run(empty, (), STATE_SPECS))(weights)
        else:
            zeros = functools.partial(untouched_zeros, weights.backend.cpu)
            self._cache, self._drawn = jax.tree.map(zeros, jax.eval_shape(lambda: empty(weights)))
        return self.cache

    def _embeddings(self, plans: Sequence[Plan], size: int) -> Any:
        """A step with none gets zeros that stay on the device, so that both kinds are one program."""
        shape = self.replicas, size, self._budget.width
        if any(plan.embeddings for plan in plans):
            rows = np.zeros(shape, np.float32)
            for replica, plan in enumerate(plans):
                for row, vector in plan.embeddings.items():
                    rows[replica, row] = vector
            return rows
        if size not in self._no_embeddings:
            self._no_embeddings[size] = jax.device_put(np.zeros(shape, np.float32), self._everywhere)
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
    data = bytearray().join([leaf.tobytes() for leaf in jax.tree.leaves(work)])
    return np.frombuffer(data, np.int32).reshape(len(work), -1)


def _unpack(packed: jax.Array, example: Any) -> Any:
    parts = iter(jnp.split(own_row(packed), np.cumsum([leaf.size for leaf in jax.tree.leaves(example)])[:-1]))
    return jax.tree.map(lambda leaf: next(parts).view(leaf.dtype).reshape(leaf.shape), example)


def _chained_step(
    shapes: Any,
    bank_structure: Any,
    weights: Decoder,
    state: tuple[Leaves, jax.Array],
    packed: jax.Array,
    embeddings: jax.Array,
    adapters: tuple[Leaves, Leaves] | None,  # a bank's leaves, and the scales
) -> tuple[Outputs, tuple[Leaves, jax.Array]]:
    (leaves, drawn), (batch, keys) = state, unpacked(own_row(packed), *shapes)
    tokens = jnp.where(
        batch.tokens >= PENDING, drawn.at[batch.tokens - PENDING].get(mode="clip"), batch.tokens
    )
    overlay = None
    if adapters:
        bank, (loras, controls) = adapters
        overlay = Overlay(bank_structure.unflatten(bank), own_row(loras), own_row(controls))
    batch = dataclasses.replace(batch, tokens=tokens, embeddings=own_row(embeddings), overlay=overlay)
    outputs, cache = step(weights, as_cache(weights, leaves), batch, keys)
    state = jax.tree.leaves(cache), drawn.at[: len(outputs.tokens)].set(outputs.tokens)
    tokens, logprobs = _from_all(outputs[:2], len(packed))
    return Outputs(tokens, logprobs, outputs.logits[None]), state


def _redraw(
    example: Redraw,
    backend: Backend,
    drawn: jax.Array,
    before: jax.Array,
    logits: jax.Array,
    packed: jax.Array,
) -> tuple[Any, jax.Array]:
    sampling, keys, chosen, live = _unpack(packed, example)
    tokens, logprobs, details = sample(logits[0], sampling, keys, backend, live)
    tokens = jnp.where(chosen, tokens, drawn[: len(tokens)])
    logprobs = jnp.where(chosen, logprobs, own_row(before))
    return _from_all((tokens, logprobs, details), len(packed)), drawn.at[: len(tokens)].set(tokens)
