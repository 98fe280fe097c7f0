"""The step, compiled once for each bucket and kept on disk."""

import functools
import os
from typing import Any

import jax
from jax.experimental import serialize_executable

from lamina.models.decoder import Cache, Decoder
from lamina.runtime.batch import MicroBatch
from lamina.runtime.step import Outputs, step
from lamina_ops import disk_cache
from lamina_ops.native.instructions import host_features


class Programs:
    """Holds the weights and the cache as flat lists, since walking their trees would cost more than a step."""

    def __init__(self, weights: Decoder, pages: int) -> None:
        self.weights = weights
        self._weights, self._weights_tree = jax.tree.flatten(weights)
        (self.device,) = self._weights[0].devices()
        self._empty_cache = functools.partial(weights.empty_cache, pages)
        self._cache, self._cache_tree = jax.tree.flatten(self._empty_cache())
        self._compiled: dict[tuple[int, int], Any] = {}

    def drop_cache(self) -> None:
        """The next step starts with an empty one."""
        self._cache = []

    def run(self, batch: MicroBatch, key: Any) -> Outputs:
        self._cache = self._cache or jax.tree.leaves(self._empty_cache())
        bucket, arguments = (len(batch.tokens), len(batch.outputs)), (self._weights, self._cache, batch, key)
        if bucket not in self._compiled:
            self._compiled[bucket] = self._compile(jax.jit(self._flat_step(), donate_argnums=1).lower(*arguments))
        outputs, self._cache = self._compiled[bucket](*arguments)
        return outputs

    def _flat_step(self) -> Any:
        weights_tree, cache_tree = self._weights_tree, self._cache_tree  # JAX's caches must not hold `self`

        def flat_step(weights: list[Any], cache: list[Any], batch: MicroBatch, key: Any) -> tuple[Outputs, Any]:
            states: Cache = cache_tree.unflatten(cache)
            outputs, states = step(weights_tree.unflatten(weights), states, batch, key)
            return outputs, jax.tree.leaves(states)

        return flat_step

    def _compile(self, lowered: Any) -> Any:
        device = self.device
        toolchain = jax.__version__, jax.lib.__version__, device.client.platform_version, os.environ.get("XLA_FLAGS")
        key = f"{toolchain} {device} {device.device_kind} {sorted(host_features())} {lowered.as_text()}"
        stored = disk_cache.cached("steps", key, lambda: serialize_executable.serialize(lowered.compile())[0])
        return serialize_executable.deserialize_and_load(
            stored, lowered.in_tree, lowered.out_tree, device.client, execution_devices=[device]
        )
