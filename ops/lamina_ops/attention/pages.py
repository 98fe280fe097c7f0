"""Keys and values in pages, and where a batch's rows are in them."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lamina_ops.backend import Backend

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]
STORED_AS = {"f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16, "q8_0": jnp.int8, "q4_0": jnp.int8}
GROUP = 32  # numbers that share a scale


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """One vector of `size` numbers for each head and slot: a layer's keys, or its values.

    Vectors are padded with zeros to the width that the back end's kernels need. A q8_0 or q4_0 number is
    its signed code times its group's scale. In q4_0, byte `i` holds code `i` in its low half, and in its
    high half the code that is half the padded size further on.
    """

    data: Array  # [heads, pages, page size, stored size], with the last two swapped if `transposed`
    scales: Float[Array, "heads pages groups page_size"] | None  # a TPU pads a short last axis to 128
    type: CacheType = dataclasses.field(metadata={"static": True})
    size: int = dataclasses.field(metadata={"static": True})
    transposed: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(
        cls, heads: int, pages: int, size: int, type: CacheType, backend: Backend, transposed: bool = False
    ) -> "Pool":
        quantized, per_byte = STORED_AS[type] == jnp.int8, 2 if type == "q4_0" else 1
        multiple = math.lcm(1 if transposed else backend.tiling.head_multiple, GROUP if quantized else 1)
        stored = math.ceil(size / per_byte / multiple) * multiple
        page = (stored, backend.page_size) if transposed else (backend.page_size, stored)
        groups, sublanes = stored * per_byte // GROUP, backend.tiling.sublanes
        groups += -groups % sublanes if groups > sublanes else 0
        scales = jnp.zeros((heads, pages, groups, backend.page_size), jnp.float32) if quantized else None
        return cls(jnp.zeros((heads, pages, *page), STORED_AS[type]), scales, type, size, transposed)

    @property
    def page_size(self) -> int:
        return self.data.shape[-1 if self.transposed else -2]

    @property
    def padded_size(self) -> int:
        return self.data.shape[-2 if self.transposed else -1] * (2 if self.type == "q4_0" else 1)

    def write(self, slots: Int[Array, " rows"], vectors: Float[Array, "rows heads size"]) -> "Pool":
        """`slots` count through the whole pool. A negative one writes nothing."""
        (heads, pages), page_size = self.data.shape[:2], self.page_size
        data, scales = self._encode(jnp.pad(vectors, ((0, 0), (0, 0), (0, self.padded_size - self.size))))
        page, slot = jnp.where(slots < 0, pages, slots // page_size), slots % page_size
        if self.transposed:
            return dataclasses.replace(self, data=self.data.at[:, page, :, slot].set(data, mode="drop"))
        # Written as whole rows of a matrix and as single numbers, which no device needs to lay out afresh.
        page = jnp.where(slots[:, None] < 0, heads * pages, jnp.arange(heads) * pages + page[:, None])
        rows = page * page_size + slot[:, None]
        data = self.data.reshape(-1, data.shape[-1]).at[rows].set(data, mode="drop").reshape(self.data.shape)
        if self.scales is not None and scales is not None:
            places = page[..., None], jnp.arange(scales.shape[-1]), slot[:, None, None]
            by_page = self.scales.reshape(-1, *self.scales.shape[2:])
            scales = by_page.at[places].set(scales, mode="drop").reshape(self.scales.shape)
        return dataclasses.replace(self, data=data, scales=scales)

    def read(self, pages: Int[Array, " *pages"]) -> Float[Array, "heads *pages page_size size"]:
        data = self.data[:, pages].swapaxes(-1, -2) if self.transposed else self.data[:, pages]
        if self.type == "q4_0":
            data = jnp.concatenate([data << 4 >> 4, data >> 4], axis=-1)
        values = data[..., : self.size].astype(jnp.float32)
        if self.scales is None:
            return values
        return values * self.scales[:, pages].swapaxes(-1, -2).repeat(GROUP, axis=-1)[..., : self.size]

    def _encode(self, vectors: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        if self.scales is None:
            return vectors.astype(self.data.dtype), None
        groups = vectors.reshape(*vectors.shape[:-1], -1, GROUP)
        low, high = groups.min(-1), groups.max(-1)
        # In q4_0 the number of the largest size gets the code -8, which has no positive twin.
        scales = (
            jnp.maximum(-low, high) / 127 if self.type == "q8_0" else jnp.where(-low > high, low, high) / -8
        )
        codes = jnp.rint(groups / jnp.where(scales == 0, 1, scales)[..., None]).reshape(vectors.shape)
        if self.type == "q8_0":
            return codes.astype(jnp.int8), scales
        first, second = jnp.split(jnp.minimum(codes, 7).astype(jnp.int8), 2, axis=-1)
        return first & 15 | second << 4, scales


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyValuePages:
    """One layer's cache, laid out for one back end."""

    keys: Pool
    values: Pool

    @classmethod
    def empty(
        cls,
        pages: int,
        heads: int,
        key_size: int,
        value_size: int,
        backend: Backend,
        type: CacheType | None = None,
    ) -> "KeyValuePages":
        """By default in float32 for exact precision, and otherwise in the device's 16-bit float."""
        type = type or ("f32" if backend.precision == "exact" else backend.tiling.half_float)
        across_lanes = backend.cpu is not None and type in ("f32", "f16")
        keys = Pool.empty(heads, pages, key_size, type, backend, transposed=across_lanes)
        return cls(keys, Pool.empty(heads, pages, value_size, type, backend))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Placement:
    """Row `i` is written to slot `slots[i]` of sequence `sequences[i]`.

    Slot `s` of sequence `q` is in page `page_table[q, s // page_size]`. A row whose slot or sequence is
    outside the table is padding: it writes nothing, and its result is undefined.
    """

    sequences: Int[Any, " rows"]
    slots: Int[Any, " rows"]
    page_table: Int[Any, "sequences pages"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sight:
    """A placement as kernels get it: int32, with windows and causality worked out and every index in range.

    A row sees slots `first` to `last` of its sequence, both included. In padding, `first` is 0, and `last`
    and `targets` are -1. Slots that a row does not see may hold anything, NaN included.
    """

    sequences: Int[Array, " rows"]
    first: Int[Array, " rows"]
    last: Int[Array, " rows"]
    targets: Int[Array, " rows"]  # where each row is written, counting slots through the whole pool
    page_table: Int[Array, "sequences pages"]

    @classmethod
    def of(
        cls, placement: Placement, pool: Pool, live: Int[Array, ""] | None, window: int | None, causal: bool
    ) -> "Sight":
        sequences, slots, table = (x.astype(jnp.int32) for x in jax.tree.leaves(placement))
        table, capacity = table.clip(0, pool.data.shape[1] - 1), table.shape[1] * pool.page_size
        placed = (sequences >= 0) & (sequences < len(table)) & (slots >= 0) & (slots < capacity)
        placed &= jnp.arange(len(slots)) < (len(slots) if live is None else live)
        sequences, slots = jnp.where(placed, sequences, 0), jnp.where(placed, slots, -1)
        targets = table[sequences, slots // pool.page_size] * pool.page_size + slots % pool.page_size
        reach, last = min(window or capacity, capacity) - 1, slots
        if not causal:  # a sequence ends with its last row in this batch
            last = jnp.minimum(slots + reach, jnp.zeros_like(table[:, 0]).at[sequences].max(slots)[sequences])
        first = jnp.maximum(slots - reach, 0)
        return cls(sequences, first, jnp.where(placed, last, -1), jnp.where(placed, targets, -1), table)


@dataclasses.dataclass(frozen=True)
class Scoring:
    """A score is `scale * q @ k`. With a cap, it then becomes `soft_cap * tanh(score / soft_cap)`."""

    scale: float
    soft_cap: float | None = None


def write(pages: KeyValuePages, k: jax.Array, v: jax.Array, sight: Sight) -> KeyValuePages:
    return KeyValuePages(pages.keys.write(sight.targets, k), pages.values.write(sight.targets, v))
