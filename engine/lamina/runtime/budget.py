"""How large the cache is, and whether the model fits."""

import dataclasses
import functools
import math

import jax

from lamina.models.blueprint import Blueprint, byte_count
from lamina.models.decoder import Decoder
from lamina.options import LoadOptions

DEFAULT_CONTEXT = 4096
DEFAULT_CACHE_BYTES = 512 << 20


@dataclasses.dataclass(frozen=True)
class Budget:
    context: int
    max_sequences: int
    pages: int
    page_size: int
    page_bytes: int
    weight_bytes: int

    @classmethod
    def plan(cls, model: Decoder, options: LoadOptions, blueprint: Blueprint) -> "Budget":
        context = options.context or min(model.trained_context, DEFAULT_CONTEXT)
        page_bytes = byte_count(jax.eval_shape(functools.partial(model.empty_cache, 1)))
        one_context = math.ceil(context / model.backend.page_size)
        allowed = options.cache_bytes or max(DEFAULT_CACHE_BYTES, one_context * page_bytes)
        if allowed < one_context * page_bytes:
            raise blueprint.error(
                f"a context of {context} tokens needs {one_context * page_bytes} bytes of cache, "
                f"but cache_bytes is {allowed}"
            )
        pages = min(allowed // page_bytes, one_context * options.max_sequences)
        return cls(
            context, options.max_sequences, pages, model.backend.page_size, page_bytes, byte_count(model)
        )

    @property
    def cache_bytes(self) -> int:
        return self.pages * self.page_bytes

    @property
    def cache_tokens(self) -> int:
        return self.pages * self.page_size
