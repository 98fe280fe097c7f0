"""Sampling as a pure function of explicit keys. A row's draw does not depend on the other rows."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

import lamina_ops as ops

TINY = 1e-30


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampling:
    """Settings for each row of logits, or scalars for all. They are data: changing one compiles nothing."""

    temperature: Float[ArrayLike, " *rows"] = 0.0
    top_k: Int[ArrayLike, " *rows"] = 0
    top_p: Float[ArrayLike, " *rows"] = 1.0
    draws: Int[ArrayLike, " *rows"] = 0  # tokens generated so far, which are folded into the key
    targets: Int[ArrayLike, " *rows"] = -1  # if not negative, whose log-probability to return


class Details(NamedTuple):
    top_tokens: Int[Array, "rows top"]
    top_logprobs: Float[Array, "rows top"]
    surprises: Float[Array, " rows"]


def request_key(seed: int, prompt_ids: Sequence[int], sample_index: int = 0) -> np.ndarray:
    """A threefry key's data. Prompts that share a seed still draw independently."""
    digest = hashlib.blake2b(np.array([seed, sample_index, *prompt_ids], "<u8").tobytes(), digest_size=8)
    return np.frombuffer(digest.digest(), "<u4")


@functools.partial(jax.jit, static_argnames="backend")
def sample(
    logits: Float[Array, "rows vocabulary"],
    sampling: Sampling,
    key: jax.Array,
    backend: ops.Backend,
    live: Int[Array, ""] | None = None,
) -> tuple[Int[Array, " rows"], Float[Array, " rows"], Details | None]:
    """A token for each row, and its log-probability under the logits as given, which is NaN if one is.

    `key` holds a key for each row, typed or as threefry's data. A single key is split among the rows.
    Temperature comes first, then top-k, then top-p. Tokens tied with the last one kept are kept too.
    """
    rows, vocabulary = logits.shape
    temperature, top_k, top_p, draws, targets = (jnp.broadcast_to(x, rows) for x in jax.tree.leaves(sampling))
    best, log_total = ops.softmax_summary(logits, backend, live)

    def logit_of(tokens: jax.Array) -> jax.Array:
        return jnp.take_along_axis(logits, tokens[:, None], axis=-1, mode="clip")

    def truncate(weights: jax.Array, wanted: jax.Array, floor: Callable[[], jax.Array]) -> jax.Array:
        def cut() -> jax.Array:
            return jnp.where(wanted[:, None] & (logits < floor()[:, None]), 0, weights)

        return jax.lax.cond(wanted.any(), cut, lambda: weights)

    def draw() -> jax.Array:
        all_weights = jnp.exp((logits - logit_of(best)) * (1 / jnp.maximum(temperature, TINY))[:, None])
        k_share, ones = (jnp.minimum(top_k, vocabulary) - 0.5) / vocabulary, jnp.ones_like(logits)
        k_weights = truncate(all_weights, top_k > 0, lambda: ops.cutoff(logits, ones, k_share, backend, live))
        p_share = jnp.maximum(top_p, TINY)
        weights = truncate(
            k_weights, top_p < 1, lambda: ops.cutoff(logits, k_weights, p_share, backend, live)
        )
        # With the lowest id as the highest score, the cutoff inverts the cumulative distribution.
        order = -jnp.arange(vocabulary, dtype=jnp.float32)
        drawn = -ops.cutoff(order, weights, 1 - _uniform(key, draws), backend, live)
        return jnp.where(temperature > 0, drawn.astype(jnp.int32), best)

    tokens = jax.lax.cond((temperature > 0).any(), draw, lambda: best)
    logprobs, is_live = (
        logit_of(jnp.where(targets < 0, tokens, targets))[:, 0] - log_total,
        jnp.arange(rows) < (rows if live is None else live),
    )
    return jnp.where(is_live, tokens, 0), jnp.where(is_live, logprobs, 0), None


def _uniform(key: jax.Array, draws: jax.Array) -> jax.Array:
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
    keys = key if key.ndim else jax.random.split(key, len(draws))
    # A folded key is itself random bits, and is the same under every JAX setting.
    bits = jax.random.key_data(jax.vmap(jax.random.fold_in)(keys, draws))[:, 0]
    return (bits >> 8).astype(jnp.float32) * 2.0**-24
