"""How large the steps and the cache are, and whether the model fits. Sizes are those on each device."""

import dataclasses
import itertools
import math
import weakref
from typing import Any

import numpy as np
import psutil
from jax.experimental import multihost_utils

from lamina.models.blueprint import Blueprint, byte_count
from lamina.models.decoder import Decoder
from lamina.models.experts import Experts
from lamina.models.keys import DEFAULT_CONTEXT
from lamina.models.module import find
from lamina.models.sharding import spans_processes
from lamina.options import LoadOptions
from lamina.runtime.batch import bucket
from lamina.runtime.rooms import Room, divide, needs
from lamina_ops import QuantizedMatrix, matmul_implementation

DEFAULT_CPU_CACHE_BYTES = 512 << 20  # for each group
DEFAULT_SPILL_BYTES = 2 << 30
# More tokens in a step would not be faster, and would hold running decodes up for longer.
CPU_STEP_TOKENS, ACCELERATOR_STEP_TOKENS = 256, 2048
CPU_EXPERT_STEP_TOKENS = 512  # as each expert gets only a few of them
STEP_OUTPUTS = 256
EXPANDED_BYTES = 6  # for each weight of a matrix, while the XLA form multiplies by it
HIDDEN_COPIES = 16  # a step's activations, as multiples of the model's width; the MLP's are most of them
EXPERT_COPIES = 4  # more, for each active expert

# On the CPU a cache takes memory only as it is written, so the system still counts the rest as available.
ENGINES = weakref.WeakSet[Any]()


@dataclasses.dataclass(frozen=True)
class Budget:
    context: int
    max_sequences: int
    step_tokens: int
    step_outputs: int
    rooms: tuple[Room, ...]  # for each group of the cache
    page_size: int
    weight_bytes: int
    work_bytes: int  # set aside for a step's activations and logits
    free_bytes: int
    width: int  # of an input embedding
    vocabulary_size: int

    @classmethod
    def plan(cls, model: Decoder, options: LoadOptions, blueprint: Blueprint, devices: list[Any]) -> Budget:
        """The cache holds at least one context, even if that does not fit: see `needed_bytes`."""
        on_cpu, page_size = devices[0].platform == "cpu", model.backend.page_size
        context = options.context or min(model.trained_context, DEFAULT_CONTEXT)
        step_outputs = max(STEP_OUTPUTS, bucket(options.max_sequences))
        active = max((layer.active for layer in find(Experts, model)), default=0)
        cpu_tokens = CPU_EXPERT_STEP_TOKENS if active else CPU_STEP_TOKENS
        step_tokens = max(cpu_tokens if on_cpu else ACCELERATOR_STEP_TOKENS, step_outputs)
        hidden = (HIDDEN_COPIES + EXPERT_COPIES * active) * step_tokens * model.embedding.shape[1]
        work_bytes = 4 * (hidden + 3 * step_outputs * model.vocabulary_size)  # two steps' logits, and a copy
        expanded = [
            m for m in find(QuantizedMatrix, model) if matmul_implementation(m, model.backend) == "xla"
        ]
        work_bytes += EXPANDED_BYTES * max((math.prod(matrix.shape) for matrix in expanded), default=0)

        free = min(map(free_bytes, devices)) // (len(devices) if on_cpu else 1)
        if spans_processes(blueprint.mesh):  # which must all build the same cache
            free = int(multihost_utils.process_allgather(np.int32(free >> 20)).min()) << 20
        spare = free - byte_count(model) - work_bytes
        wanted = needs(model, context, options.max_sequences, step_tokens)
        least = [need.least.bytes for need in wanted]
        if options.cache_bytes and options.cache_bytes < sum(least):
            raise blueprint.error(
                f"a context of {context} tokens needs {sum(least)} bytes of cache, "
                f"but cache_bytes is {options.cache_bytes}"
            )
        # By default there is room left for a second model.
        default = sum(_cpu_bytes(need.least, options.max_sequences) for need in wanted) if on_cpu else spare
        allowed = options.cache_bytes or min(spare // 2, default)
        spill = DEFAULT_SPILL_BYTES * (options.prefix_cache and not on_cpu)
        spill = spill if options.spill_bytes is None else options.spill_bytes
        copies = blueprint.mesh.size if blueprint.mesh else 1
        rooms = divide(wanted, allowed, spill // copies)
        return cls(
            context, options.max_sequences, step_tokens, step_outputs, rooms, page_size,
            byte_count(model), work_bytes, free, model.embedding.shape[1], model.vocabulary_size,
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
    def table_columns(self) -> tuple[int, ...]:
        """The groups' page tables lie side by side. This is where each starts, and where the last ends."""
        widths = (
            1 if room.group.recurrent else math.ceil(self.context / self.page_size) for room in self.rooms
        )
        return tuple(itertools.accumulate(widths, initial=0))

    @property
    def table_shape(self) -> tuple[int, int]:
        return self.max_sequences, self.table_columns[-1]

    @property
    def pages(self) -> int:
        """Of the group that keeps the most tokens."""
        return next((room.pages for room in self.rooms if not room.group.recurrent), 0)

    @property
    def page_bytes(self) -> int:
        """Of one page in every group that holds tokens."""
        return sum(room.page_bytes for room in self.rooms if not room.group.recurrent)

    def bytes_read_at(self, length: float) -> float:
        """How much of the cache a sequence of this length reads in a step."""
        return sum(
            page_bytes * (1 if group.recurrent else min(length, group.window or length) / self.page_size)
            for group, _, page_bytes, _ in self.rooms
        )

    @property
    def cache_bytes(self) -> int:
        return sum(room.bytes for room in self.rooms)

    @property
    def cache_tokens(self) -> int:
        return self.pages * self.page_size

    @property
    def needed_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.work_bytes


def _cpu_bytes(least: Room, sequences: int) -> int:
    """A group's default share. Recurrent states can be so large that the usual one would seat too few."""
    states = (sequences + 1) * least.page_bytes if least.group.recurrent else 0
    return max(DEFAULT_CPU_CACHE_BYTES, least.bytes, states)


def free_bytes(device: Any) -> int:
    """What JAX's allocator may still take, which on a GPU is by default less than the card has."""
    if (statistics := device.memory_stats()) and statistics.get("bytes_limit"):
        return statistics["bytes_limit"] - statistics["bytes_in_use"]
    return psutil.virtual_memory().available - sum(engine.untouched_bytes for engine in list(ENGINES))
