"""The step, compiled once for each bucket and kept on disk."""

import contextlib
import dataclasses
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable

from lamina.models.decoder import Cache, Decoder
from lamina.runtime.batch import MicroBatch
from lamina.runtime.step import Outputs, step
from lamina_ops import disk_cache
from lamina_ops.native.instructions import host_features


class Programs:
    """Holds the weights and the cache as flat lists, as walking their trees can cost more than a step."""

    def __init__(self, weights: Decoder, pages: int, max_outputs: int) -> None:
        self.weights, self._pages, self._max_outputs = weights, pages, max_outputs
        self._leaves, self._weights_tree = jax.tree.flatten(weights)
        (self.device,) = self._leaves[0].devices()
        self._state, self._state_tree = jax.tree.flatten(self._empty_state())
        self._compiled: dict[tuple[int, int], Any] = {}

    def stand_in(self, output: int) -> int:
        """An id that the next step reads as the token that the last one drew for this output."""
        return self.weights.vocabulary_size + output

    def is_compiled(self, tokens: int, outputs: int) -> bool:
        return (tokens, outputs) in self._compiled

    def reset(self) -> None:
        """The next step starts with an empty cache."""
        self._state = []

    def wait(self) -> None:
        """Until no step runs. A step's error is left to whoever reads its outputs."""
        with contextlib.suppress(RuntimeError):
            jax.block_until_ready(self._state)

    def run(self, batch: MicroBatch, key: Any) -> Outputs:
        self._state = self._state or jax.tree.leaves(self._empty_state())
        bucket, arguments = (len(batch.tokens), len(batch.outputs)), (self._leaves, self._state, batch, key)
        if bucket not in self._compiled:
            chained = functools.partial(_chained_step, self._weights_tree, self._state_tree)
            self._compiled[bucket] = self._compile(jax.jit(chained, donate_argnums=1).lower(*arguments))
        outputs, self._state = self._compiled[bucket](*arguments)
        return outputs

    def _empty_state(self) -> tuple[Cache, jax.Array]:
        return self.weights.empty_cache(self._pages), jnp.zeros(self._max_outputs, jnp.int32)

    def _compile(self, lowered: Any) -> Any:
        device = self.device
        toolchain = (
            jax.__version__,
            jax.lib.__version__,
            device.client.platform_version,
            os.environ.get("XLA_FLAGS"),
        )
        key = f"{toolchain} {device} {device.device_kind} {sorted(host_features())} {lowered.as_text()}"
        stored = disk_cache.cached("steps", key, lambda: serialize_executable.serialize(lowered.compile())[0])
        return serialize_executable.deserialize_and_load(
            stored, lowered.in_tree, lowered.out_tree, device.client, execution_devices=[device]
        )


def _chained_step(
    weights_tree: Any, state_tree: Any, leaves: list[Any], state: list[Any], batch: MicroBatch, key: Any
) -> tuple[Outputs, list[Any]]:
    weights, (cache, drawn) = weights_tree.unflatten(leaves), state_tree.unflatten(state)
    output = batch.tokens - weights.vocabulary_size
    tokens = jnp.where(output >= 0, drawn.at[output].get(mode="clip"), batch.tokens)
    outputs, cache = step(weights, cache, dataclasses.replace(batch, tokens=tokens), key)
    return outputs, jax.tree.leaves((cache, drawn.at[: len(outputs.tokens)].set(outputs.tokens)))
