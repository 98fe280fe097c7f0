"""Keys and values in pages, and where a batch's rows are in them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

PAGE_SIZE = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyValuePages:
    """One layer's pool. Inside a page the layout belongs to the kernels: keys lie across the lanes."""

    keys: Float[Array, "heads pages key_size page_size"]
    values: Float[Array, "heads pages page_size padded_value_size"]

    @classmethod
    def empty(cls, pages: int, heads: int, key_size: int, value_size: int, dtype: Any) -> "KeyValuePages":
        keys = jnp.zeros((heads, pages, key_size, PAGE_SIZE), dtype)
        return cls(keys, jnp.zeros((heads, pages, PAGE_SIZE, value_size + -value_size % PAGE_SIZE), dtype))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Placement:
    """Row `i` is written to slot `slots[i]` of sequence `sequences[i]`, and attends to the slots up to it.

    Slot `s` of sequence `q` is in page `page_table[q, s // PAGE_SIZE]`. A row whose slot or sequence
    is outside the table is padding: it writes nothing, and its result is undefined.
    """

    sequences: Int[Array, " rows"]
    slots: Int[Array, " rows"]
    page_table: Int[Array, "sequences pages"]
