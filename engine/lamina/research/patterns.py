"""The attention pattern as a tap. The kernels never hold it, so it is rebuilt from the queries and keys."""

from collections.abc import Iterable

import jax

import lamina_ops as ops
from lamina.models.decoder import Decoder
from lamina.models.layers import Attention, Tap
from lamina.models.module import find
from lamina.research.names import activation_names


def with_patterns(model: Decoder, tap: Tap, names: str | Iterable[str] = "blk.*.pattern") -> Tap:
    """A tap for `model(ids, tap)` that also calls `tap` with the patterns among `names`."""
    wanted = set(activation_names(model, names))
    layers = {layer.name: layer for layer in find(Attention, model) if f"{layer.name}.pattern" in wanted}
    latest: dict[str, jax.Array] = {}

    def tapped(name: str, value: jax.Array) -> jax.Array:
        block, _, kind = name.rpartition(".")
        if block not in layers:
            return tap(name, value)
        if kind == "heads":
            q, k, v = (latest.pop(part) for part in ("queries", "keys", "values"))
            pattern = ops.attention_pattern(q, k, model.backend, layers[block].scale, layers[block].window)
            if (edited := tap(f"{block}.pattern", pattern)) is not pattern:
                # Only the change is mixed in, so whatever the edit leaves alone keeps the kernel's bits.
                value = value + ops.mix_values(edited - pattern, v, model.backend)
        value = tap(name, value)
        if kind in ("queries", "keys", "values"):
            latest[kind] = value
        return value

    return tapped
