"""Rotary position embeddings."""

import math

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lamina.models.blueprint import Blueprint
from lamina.models.module import Module

Rotation = tuple[Float[Array, "tokens head_size"], Float[Array, "tokens head_size"]]


class Rope(Module):
    """Rotates adjacent pairs of dimensions. Every kind of scaling is folded into the frequencies."""

    def __init__(self, blueprint: Blueprint, head_size: int) -> None:
        size, base = (
            blueprint.count("rope.dimension_count", head_size),
            blueprint.positive("rope.freq_base", 1e4),
        )
        if size % 2 or head_size % 2 or size > head_size:
            raise blueprint.error(f"RoPE cannot rotate {size} dimensions of heads of {head_size}")
        frequencies = base ** (-np.arange(0, size, 2) / size)
        if blueprint.has("rope_freqs.weight"):
            tensor = blueprint.claim("rope_freqs.weight", size // 2)
            factors = gguf.dequantize(tensor.read(), tensor.type)
            if not (factors > 0).all():
                raise blueprint.error(f"every factor in {tensor.name} must be above 0, not {factors.min()}")
            frequencies /= factors

        kind = blueprint.setting("rope.scaling.type", str, "linear")
        factor = blueprint.setting(
            "rope.scaling.factor", float, blueprint.setting("rope.scale_linear", float, 0)
        )
        factor = blueprint.positive("rope.scaling.factor", factor) if factor else 1.0  # 0 stands for none
        magnitude = blueprint.positive("rope.scaling.attn_factor", 1.0)
        if kind == "linear":
            frequencies /= factor
        elif kind == "yarn":
            stretched = _yarn_ramp(blueprint, size, base)
            frequencies *= 1 - stretched + stretched / factor
            magnitude *= blueprint.positive(
                "rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(max(factor, 1))
            )
        elif kind != "none":
            raise blueprint.error(f"the RoPE scaling {kind!r} is not among none, linear and yarn")

        still = (0, head_size - size)
        signed = np.stack([-frequencies, frequencies], axis=-1).ravel()
        self.frequencies = np.pad(signed, still).astype(np.float32)
        self.magnitudes = np.pad(np.full(size, magnitude, np.float32), still, constant_values=1)

    def __call__(self, positions: Int[Array, "axes tokens"]) -> Rotation:
        """The cosines and sines that `lamina_ops.rotate` takes."""
        cos, sin = self.turn(positions[0])
        return cos * self.magnitudes, sin * self.magnitudes

    def turn(self, shifts: Int[Array, " tokens"]) -> Rotation:
        """What moves a vector on by some positions, and leaves its length as it is."""
        angles: jax.Array = shifts[:, None].astype(jnp.float32) * self.frequencies
        return jnp.cos(angles), jnp.sin(angles)


def _yarn_ramp(blueprint: Blueprint, size: int, base: float) -> np.ndarray:
    """0 for pairs that turn many times in the original context, rising to 1 for those that turn little."""
    context = blueprint.count("rope.scaling.original_context_length", blueprint.count("context_length"))

    def pair_that_turns(times: float) -> float:
        return size * math.log(context / (times * 2 * math.pi)) / (2 * max(math.log(base), 1e-9))

    low = max(math.floor(pair_that_turns(blueprint.positive("rope.scaling.yarn_beta_fast", 32.0))), 0)
    high = min(math.ceil(pair_that_turns(blueprint.positive("rope.scaling.yarn_beta_slow", 1.0))), size - 1)
    return np.clip((np.arange(size // 2) - low) / max(high - low, 0.001), 0, 1)
