"""The step, compiled once for each bucket and kept on disk."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import PartitionSpec as P

from lamina.models.decoder import Cache, Decoder
from lamina.models.sharding import DATA, TENSOR, spans_processes
from lamina.runtime.batch import MicroBatch
from lamina.runtime.step import Outputs, step
from lamina_ops import disk_cache
from lamina_ops.native.instructions import host_features

Work = tuple[MicroBatch, Any]  # one replica's batch, and the keys of its outputs
State = tuple[list[jax.Array], jax.Array]  # the cache's leaves, and the tokens that the last step drew
STATE_SPECS = (P(TENSOR, DATA), P(DATA))


class Programs:
    """Runs steps on every replica at once: each place on a mesh's data axis has its own batch and cache.

    The weights and the cache are held as flat lists, as walking their trees can cost more than a step.
    """

    def __init__(self, weights: Decoder, pages: int, max_outputs: int) -> None:
        self.weights, self._sharding = weights, weights.sharding
        self._leaves, self._tree = jax.tree.flatten(weights)
        self.mesh = self._sharding.mesh if self._sharding else None
        self.devices = list(self.mesh.devices.flat if self.mesh else self._leaves[0].devices())
        self.replicas = self.mesh.shape[DATA] if self.mesh else 1
        empty = functools.partial(_empty_state, pages, max_outputs)
        self._make_state = jax.jit(self._sharding.run(empty, (), STATE_SPECS)) if self._sharding else empty
        self._state: State | None = self._make_state(weights)
        self._compiled: dict[tuple[int, int], Any] = {}

    def stand_in(self, output: int) -> int:
        """An id that the next step reads as the token that the last one drew for this output."""
        return self.weights.vocabulary_size + output

    def is_compiled(self, tokens: int, outputs: int) -> bool:
        return (tokens, outputs) in self._compiled

    def reset(self) -> None:
        """The next step starts with an empty cache."""
        self._state = None

    def wait(self) -> None:
        """Until no step runs. A step's error is left to whoever reads its outputs."""
        with contextlib.suppress(RuntimeError):
            jax.block_until_ready(self._state)

    def run(self, work: Sequence[Work]) -> Outputs:
        """The outputs have a first axis of replicas."""
        self._state = self._state or self._make_state(self.weights)
        arguments = self._leaves, self._state, np.array([_pack(one) for one in work])
        if (bucket := (len(work[0][0].tokens), len(work[0][0].outputs))) not in self._compiled:
            self._compiled[bucket] = self._compile(work[0], arguments)
        outputs, self._state = self._compiled[bucket](*arguments)
        return outputs

    def _compile(self, example: Work, arguments: tuple[Any, ...]) -> Any:
        program: Any = functools.partial(_chained_step, example)
        if self._sharding:
            program = self._sharding.run(
                program, (STATE_SPECS, P()), (Outputs._make([P(), P(), P(DATA)]), STATE_SPECS)
            )
        else:
            program = functools.partial(_unflattened, self._tree, program)
        lowered = jax.jit(program, donate_argnums=1).lower(*arguments)
        # Processes may have to compile together. JAX saves no code for what it got from its own cache.
        if not spans_processes(self.mesh) and not jax.config.values["jax_compilation_cache_dir"]:
            with contextlib.suppress(RuntimeError, ValueError):  # not every device can save a program
                return self._through_disk(lowered)
        return lowered.compile()

    def _through_disk(self, lowered: Any) -> Any:
        client, kind = self.devices[0].client, self.devices[0].device_kind
        toolchain = jax.__version__, jax.lib.__version__, client.platform_version, os.environ.get("XLA_FLAGS")
        key = f"{toolchain} {self.devices} {kind} {sorted(host_features())} {lowered.as_text()}"
        stored = disk_cache.cached("steps", key, lambda: serialize_executable.serialize(lowered.compile())[0])
        return serialize_executable.deserialize_and_load(
            stored, lowered.in_tree, lowered.out_tree, client, execution_devices=self.devices
        )


def _unflattened(tree: Any, program: Any, leaves: list[jax.Array], *arguments: Any) -> Any:
    return program(jax.tree.unflatten(tree, leaves), *arguments)


def _empty_state(pages: int, max_outputs: int, weights: Decoder) -> State:
    return jax.tree.leaves(weights.empty_cache(pages)), jnp.zeros(max_outputs, jnp.int32)


def _pack(work: Work) -> np.ndarray:
    """All of a step's inputs in one array, since each array is a transfer of its own."""
    return np.concatenate([leaf.reshape(-1).view(np.int32) for leaf in jax.tree.leaves(work)])


def _unpack(packed: jax.Array, example: Work) -> Work:
    parts = iter(jnp.split(packed, np.cumsum([leaf.size for leaf in jax.tree.leaves(example)])[:-1]))
    return jax.tree.map(lambda leaf: next(parts).view(leaf.dtype).reshape(leaf.shape), example)


def _chained_step(example: Work, weights: Decoder, state: State, packed: jax.Array) -> tuple[Outputs, State]:
    (leaves, drawn), replicated = state, len(packed) > 1
    batch, key = _unpack(packed[jax.lax.axis_index(DATA) if replicated else 0], example)
    output = batch.tokens - weights.vocabulary_size
    tokens = jnp.where(output >= 0, drawn.at[output].get(mode="clip"), batch.tokens)
    cache: Cache = jax.tree.unflatten(
        jax.tree.structure(jax.eval_shape(lambda: weights.empty_cache(1))), leaves
    )
    outputs, cache = step(weights, cache, dataclasses.replace(batch, tokens=tokens), key)
    small = (jax.lax.all_gather(x, DATA) if replicated else x[None] for x in outputs[:2])
    state = jax.tree.leaves(cache), drawn.at[: len(outputs.tokens)].set(outputs.tokens)
    return Outputs(next(small), next(small), outputs.logits[None]), state
