"""How the GPU's attention kernel divides its work and its shared memory."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp

from lamina_ops.attention.pages import GROUP, KeyValuePages, Pool

TILE = 64  # rows of a tensor-core product, slots of a page, and 16-bit numbers in a swizzled line
SHARED_BYTES = {"gpu-wgmma": 226 * 1024, "gpu-mma": 98 * 1024}  # a block's limit, less 1 KB for barriers
TWO_BLOCKS_BYTES = 112 * 1024  # with two on a core, one's softmax overlaps the other's products


def part_start(part: Any) -> Any:
    """The first page of a part of the context. Parts have 2, 3, 4, ... pages.

    A deep decode then has about as many parts to merge as pages to walk in each.
    """
    return part * (part + 3) >> 1


def _codes_per_byte(pool: Pool) -> int:
    return pool.padded_size // pool.data.shape[-1]


@dataclasses.dataclass(frozen=True)
class Plan:
    """A unit is what one block computes for a tile: some query heads of one KV head, and some columns."""

    kv_heads: int
    head_chunks: int  # for each KV head
    heads: int  # in a chunk, padding included
    key_width: int
    value_chunks: int
    value_width: int  # of a chunk
    dtype: Any  # of the tensor cores' operands
    stages: int  # pages in flight; 0 if not even one fits

    @classmethod
    def of(cls, implementation: str, group: int, pages: KeyValuePages) -> "Plan":
        keys, values = pages.keys, pages.values
        # Two accumulators of 128 columns are as much as the registers hold.
        key_width, value_width = keys.padded_size, math.gcd(values.padded_size, 128)
        head_chunks = math.ceil(group / TILE)
        heads = math.ceil(group / head_chunks)
        heads += heads % (128 // value_width)  # 128 threads share the store of a token's results

        fixed, stage = 2 * TILE * key_width, 2 * TILE * (key_width + value_width)
        if keys.scales is not None:
            scales = 4 * TILE * (key_width + values.padded_size) // GROUP
            fixed, stage = fixed + stage, stage // 2 // _codes_per_byte(keys) + scales
        limit = SHARED_BYTES[implementation]
        paired, alone = ((room - fixed) // stage for room in (min(limit, TWO_BLOCKS_BYTES), limit))
        return cls(
            len(keys.data),
            head_chunks,
            heads,
            key_width,
            values.padded_size // value_width,
            value_width,
            jnp.bfloat16 if keys.type == "bf16" else jnp.float16,
            max(0, min(paired if paired >= 2 else alone, 3)),
        )

    @property
    def tokens(self) -> int:
        return TILE // self.heads

    @property
    def units(self) -> int:
        return self.kv_heads * self.head_chunks * self.value_chunks
