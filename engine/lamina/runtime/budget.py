"""How large the steps and the cache are, and whether the model fits. Sizes are those on each device."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from lamina.models.blueprint import Blueprint, byte_count
from lamina.models.decoder import Decoder
from lamina.models.module import find
from lamina.models.sharding import spans_processes
from lamina.options import LoadOptions
from lamina.runtime.batch import bucket
from lamina_ops import QuantizedMatrix, matmul_implementation

DEFAULT_CONTEXT = 4096
DEFAULT_CPU_CACHE_BYTES = 512 << 20
DEFAULT_SPILL_BYTES = 2 << 30
# More tokens in a step would not be faster, and would hold running decodes up for longer.
CPU_STEP_TOKENS, ACCELERATOR_STEP_TOKENS = 256, 2048
STEP_OUTPUTS = 256
EXPANDED_BYTES = 6  # for each weight of a matrix, while the XLA form multiplies by it
HIDDEN_COPIES = 16  # a step's activations, as multiples of the model's width; the MLP's are most of them


@dataclasses.dataclass(frozen=True)
class Budget:
    context: int
    max_sequences: int
    step_tokens: int
    step_outputs: int
    pages: int
    page_size: int
    page_bytes: int
    weight_bytes: int
    work_bytes: int  # set aside for a step's activations and logits
    free_bytes: int
    spill_pages: int  # that may wait in host memory
    width: int  # of an input embedding
    vocabulary_size: int

    @classmethod
    def plan(cls, model: Decoder, options: LoadOptions, blueprint: Blueprint, devices: list[Any]) -> "Budget":
        """The cache holds at least one context, even if that does not fit: see `needed_bytes`."""
        on_cpu, page_size = devices[0].platform == "cpu", model.backend.page_size
        context = options.context or min(model.trained_context, DEFAULT_CONTEXT)
        step_outputs = max(STEP_OUTPUTS, bucket(options.max_sequences))
        step_tokens = max(CPU_STEP_TOKENS if on_cpu else ACCELERATOR_STEP_TOKENS, step_outputs)
        hidden = HIDDEN_COPIES * step_tokens * model.embedding.shape[1]
        work_bytes = 4 * (hidden + 3 * step_outputs * model.vocabulary_size)  # two steps' logits, and a copy
        expanded = [
            m for m in find(QuantizedMatrix, model) if matmul_implementation(m, model.backend) == "xla"
        ]
        work_bytes += EXPANDED_BYTES * max((math.prod(matrix.shape) for matrix in expanded), default=0)

        free = min(map(free_bytes, devices)) // (len(devices) if on_cpu else 1)
        if spans_processes(blueprint.mesh):  # which must all build the same cache
            free = int(multihost_utils.process_allgather(np.int32(free >> 20)).min()) << 20
        spare = free - byte_count(model) - work_bytes
        page_bytes = byte_count(jax.eval_shape(functools.partial(model.empty_cache, 1)))
        one_context = math.ceil(context / page_size)
        if options.cache_bytes and options.cache_bytes < one_context * page_bytes:
            raise blueprint.error(
                f"a context of {context} tokens needs {one_context * page_bytes} bytes of cache, "
                f"but cache_bytes is {options.cache_bytes}"
            )
        # By default there is room left for a second model.
        allowed = options.cache_bytes or min(spare // 2, DEFAULT_CPU_CACHE_BYTES if on_cpu else spare)
        pages = max(one_context, min(allowed // page_bytes, one_context * options.max_sequences))
        spill = DEFAULT_SPILL_BYTES * (options.prefix_cache and not on_cpu)
        spill = spill if options.spill_bytes is None else options.spill_bytes
        copies = blueprint.mesh.size if blueprint.mesh else 1
        return cls(
            context, options.max_sequences, step_tokens, step_outputs, pages, page_size,
            page_bytes, byte_count(model), work_bytes, free, spill // (page_bytes * copies),
            model.embedding.shape[1], model.vocabulary_size,
        )  # fmt: skip

    def bucket_for(self, tokens: int, outputs: int) -> tuple[int, int]:
        """The sizes of the step that holds so many. Outputs have few sizes, to keep the programs few."""
        size, output_sizes = bucket(tokens), (1, bucket(self.max_sequences), self.step_outputs)
        return size, min(size, next(n for n in output_sizes if n >= outputs))

    @property
    def buckets(self) -> list[tuple[int, int]]:
        sizes = [1 << power for power in range(self.step_tokens.bit_length())]
        return sorted({self.bucket_for(a, b) for a in sizes for b in sizes if b <= min(a, self.step_outputs)})

    @property
    def table_shape(self) -> tuple[int, int]:
        return self.max_sequences, math.ceil(self.context / self.page_size)

    @property
    def cache_bytes(self) -> int:
        return self.pages * self.page_bytes

    @property
    def cache_tokens(self) -> int:
        return self.pages * self.page_size

    @property
    def needed_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.work_bytes


def free_bytes(device: Any) -> int:
    """What JAX's allocator may still take, which on a GPU is by default less than the card has."""
    if (statistics := device.memory_stats()) and statistics.get("bytes_limit"):
        return statistics["bytes_limit"] - statistics["bytes_in_use"]
    return psutil.virtual_memory().available
