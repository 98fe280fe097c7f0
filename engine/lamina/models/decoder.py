"""What every decoder has: embeddings, a stack of blocks, and an output matrix."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

import lamina_ops as ops
from lamina.models.blueprint import Blueprint
from lamina.models.layers import Hidden, Norm, Pass, Tap, no_tap
from lamina.models.rope import Rope

Cache = tuple[Any, ...]  # each block's state
Logits = Float[Array, "outputs vocabulary"]


class Block(Protocol):
    name: str

    def empty_state(self, pages: int, backend: ops.Backend) -> Any: ...

    def mix(self, x: Hidden, state: Any, run: Pass) -> tuple[Hidden, Any]:
        """The half in which tokens meet. `state` is None in a pass with no cache."""

    def feed_forward(self, x: Hidden, run: Pass) -> Hidden:
        """The half that works on each token apart."""


class Decoder(nnx.Module):
    """The weights, as a pytree. Calling it is a plain forward pass over one sequence, with no cache."""

    def __init__(self, blueprint: Blueprint, rope: Rope, blocks: Sequence[Block]) -> None:
        width, table = (
            blueprint.count("embedding_length"),
            blueprint.checkpoint.tensors.get("token_embd.weight"),
        )
        tokens = blueprint.checkpoint.setting("tokenizer.ggml.tokens", list, [])
        self.vocabulary_size = len(tokens) or (table.shape[0] if table else 0)
        self.trained_context, self.backend = blueprint.count("context_length"), blueprint.backend
        self.embedding = nnx.data(blueprint.matrix("token_embd.weight", self.vocabulary_size, width))
        self.rope, self.blocks = rope, nnx.List(blocks)
        self.norm = Norm(blueprint, "output_norm", width)
        tied = not blueprint.has("output.weight")
        self.output = nnx.data(
            None if tied else blueprint.matrix("output.weight", self.vocabulary_size, width)
        )

    def empty_cache(self, pages: int) -> Cache:
        """A pool of `pages` pages of `backend.page_size` tokens."""
        return tuple(block.empty_state(pages, self.backend) for block in self.blocks)

    def __call__(
        self, tokens: Int[Array, " tokens"] | Hidden, tap: Tap = no_tap, axis: str | None = None
    ) -> Logits:
        """The logits after each of some ids, or of some input embeddings."""
        tokens = jnp.asarray(tokens)
        x = tokens if tokens.ndim == 2 else self.embedding.take(tokens)
        run = Pass(self.backend, self.rope(jnp.arange(len(x))[None]), tap=tap, axis=axis)
        return self.run(x, (None,) * len(self.blocks), run)[0]

    def run(
        self, x: Hidden, cache: Cache, run: Pass, outputs: tuple[jax.Array, jax.Array] | None = None
    ) -> tuple[Logits, Cache]:
        """`outputs` are the rows that need logits, and how many of those are live. None stands for all."""
        x, states = run.tap("embeddings", x), []
        for block, state in zip(self.blocks, cache, strict=True):
            with jax.named_scope(block.name):
                x, state = block.mix(x, state, run)
                states.append(state)
                if outputs is not None and len(states) == len(cache):  # no later block needs the other rows
                    x, run = x[outputs[0]], dataclasses.replace(run, live=outputs[1])
                x = run.tap(f"{block.name}.residual", block.feed_forward(x, run))
        matrix = self.embedding if self.output is None else self.output
        return ops.matmul(self.norm(x, run), matrix, run.backend, live=run.live), tuple(states)
