"""Paged attention on the CPU.

A query meets the context in blocks at fixed offsets, with a running softmax. Queries that share a sequence
and a key head share each block's loads, and a block that one of them cannot see leaves its state as it
was. So a query's bits are the same in prefill and in decode.
"""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax

from lamina_ops.attention.pages import PAGE_SIZE, KeyValuePages, Placement
from lamina_ops.native.code import ADDRESS, F32, I32, I64, LANES, Code, Pointer, Value
from lamina_ops.native.functions import LOG2_E, exp2
from lamina_ops.native.launch import Cpu, Input, Job, Output, Size
from lamina_ops.native.rows import live_count, live_rows, pad_to

PAGES_PER_BLOCK = 4
BLOCK = PAGES_PER_BLOCK * PAGE_SIZE
QUERIES_PER_TILE = 6
QUERIES_PER_TASK = 96
LOWEST_PEAK = -1e30  # finite, so that a block with nothing visible changes nothing


@dataclasses.dataclass(frozen=True)
class Heads:
    kv: int
    group: int
    key_size: int
    value_size: int  # padded to whole vectors


@dataclasses.dataclass
class Paging:
    """Finds slots in the pool. Whatever the tables hold, no address is outside it."""

    keys: Pointer
    values: Pointer
    sequences: Pointer
    slots: Pointer
    page_table: Pointer
    sequence_count: Value
    table_width: Value
    page_count: Value
    heads: Heads

    def is_placed(self, row: Value) -> Value:
        sequence, slot = self.sequences[row].to(I64), self.slots[row].to(I64)
        in_table = (sequence >= 0) & (sequence < self.sequence_count)
        return in_table & (slot >= 0) & (slot < self.table_width * PAGE_SIZE)

    def page(self, row: Value, head: Value, index: Value) -> tuple[Pointer, Pointer]:
        """The keys and the values in the `index`-th page of a placed row's sequence."""
        code = row.code
        entry = self.sequences[row].to(I64) * self.table_width + code.minimum(index, self.table_width - 1)
        page = head * self.page_count + code.clamp(self.page_table[entry].to(I64), 0, self.page_count - 1)
        keys = self.keys + page * (PAGE_SIZE * self.heads.key_size)
        return keys, self.values + page * (PAGE_SIZE * self.heads.value_size)


def _as_stored(value: Value, pool: Pointer) -> Value:
    return value if pool.element == F32 else value.to(pool.element)


def _load(pool: Pointer, offset: Value | int) -> Value:
    return pool.load(offset) if pool.element == F32 else pool.load(offset).to(F32)


def write(
    code: Code, task: Value, *, k: Pointer, v: Pointer, live: Pointer, rows: Value, **tables: Any
) -> None:
    paging = Paging(**tables)
    heads = paging.heads
    for row in live_rows(task, live, rows, PAGE_SIZE):
        slot = paging.slots[row].to(I64)
        for head in code.range(0, code.where(paging.is_placed(row), heads.kv, 0)):
            keys, values = paging.page(row, head, slot // PAGE_SIZE)
            keys, values = keys + slot % PAGE_SIZE, values + slot % PAGE_SIZE * heads.value_size
            source = row * heads.kv + head
            for start in range(0, heads.key_size, LANES):
                lanes = min(LANES, heads.key_size - start)
                key = _as_stored((k + source * heads.key_size).load(start, lanes), keys)
                for lane in range(lanes):
                    keys[(start + lane) * PAGE_SIZE] = key.lane(lane)
            for start in range(0, heads.value_size, LANES):
                values[start] = _as_stored((v + source * heads.value_size).load(start), values)


class Queries:
    """The queries of one task, on the stack, each with the state of its running softmax."""

    def __init__(
        self, code: Code, heads: Heads, capacity: int, tile: int, vectors: int, window: Value
    ) -> None:
        self.code, self.heads, self.tile, self.vectors, self.window = code, heads, tile, vectors, window
        self.scaled, self.slots = code.stack(F32, capacity * heads.key_size), code.stack(I64, capacity)
        self.peaks, self.totals = code.stack(F32, capacity), code.stack(F32, capacity * LANES)
        self.mixed = code.stack(F32, capacity * heads.value_size)
        self.weights, self.fades = code.stack(F32, tile * BLOCK), code.stack(F32, tile)

    def start(self, index: Value, query: Pointer, scale: Value, slot: Value) -> None:
        size, zeros = self.heads.key_size, self.code.full(0.0)
        for start in range(0, size, LANES):
            self.scaled[index * size + start] = query.load(start, min(LANES, size - start)) * scale
        self.slots[index], self.peaks[index], self.totals[index * LANES] = slot, LOWEST_PEAK, zeros
        for start in range(0, self.heads.value_size, LANES):
            self.mixed[index * self.heads.value_size + start] = zeros

    def finish(self, index: Value, out: Pointer) -> None:
        inverse = 1.0 / self.totals.load(index * LANES).sum()
        for start in range(0, self.heads.value_size, LANES):
            out[start] = self.mixed.load(index * self.heads.value_size + start) * inverse

    def score(self, first: Value, keys: list[Pointer], ahead: list[Pointer]) -> None:
        """Put a tile's scores for one block in `weights`, and prefetch the pages in `ahead`."""
        code, size = self.code, self.heads.key_size
        for page in range(0, PAGES_PER_BLOCK, self.vectors):
            pages = range(page, page + self.vectors)
            sums = {(q, p): code.variable(code.full(0.0)) for q in range(self.tile) for p in pages}
            for dimension in code.range(0, size):
                column = {p: _load(keys[p], dimension * PAGE_SIZE) for p in pages}
                for p in pages:
                    (ahead[p] + dimension * PAGE_SIZE).prefetch()
                query = [(self.scaled + (first * size + dimension))[q * size] for q in range(self.tile)]
                for (q, p), total in sums.items():
                    total.value = code.fma(column[p], query[q], total.value)
            for (q, p), total in sums.items():
                self.weights[q * BLOCK + p * PAGE_SIZE] = total.value

    def weigh(self, first: Value, block_start: Value) -> None:
        """Turn the scores into weights, against each query's new peak."""
        code = self.code
        for q in code.range(0, self.tile):
            index, weights = first + q, self.weights + q * BLOCK
            scores = []
            for start in range(0, BLOCK, LANES):
                age = (self.slots[index] - block_start).to(I32) - code.constant(
                    range(start, start + LANES), I32
                )
                scores.append(
                    code.where((age >= 0) & (age < self.window.to(I32)), weights.load(start), -math.inf)
                )
            peak = code.maximum(functools.reduce(code.maximum, scores).max(), self.peaks[index])
            fade, shares = exp2(self.peaks[index] - peak), [exp2(score - peak) for score in scores]
            self.peaks[index], self.fades[q] = peak, fade
            added = functools.reduce(operator.add, shares)
            self.totals[index * LANES] = code.fma(self.totals.load(index * LANES), fade, added)
            for page, share in enumerate(shares):
                weights[page * PAGE_SIZE] = share

    def mix(
        self, first: Value, values: Pointer, element: Any, begin: Value, end: Value, ahead: Pointer
    ) -> None:
        """Add the weighted values at offsets `begin` to `end` of the block. The rest may hold anything."""
        code, size = self.code, self.heads.value_size
        mixed = self.mixed + first * size
        for chunk in range(0, size, self.vectors * LANES):
            starts = range(chunk, min(size, chunk + self.vectors * LANES), LANES)
            sums = {
                (q, start): code.variable(mixed.load(q * size + start) * self.fades[q])
                for q in range(self.tile)
                for start in starts
            }
            for offset in code.range(begin, end):
                value = (values + offset // PAGE_SIZE).follow(element) + offset % PAGE_SIZE * size
                later = (ahead + offset // PAGE_SIZE).follow(element) + offset % PAGE_SIZE * size
                for start in starts[::2]:
                    (later + start).prefetch()
                parts = {start: _load(value, start) for start in starts}
                weights = [(self.weights + offset)[q * BLOCK] for q in range(self.tile)]
                for (q, start), total in sums.items():
                    total.value = code.fma(parts[start], weights[q], total.value)
            for (q, start), total in sums.items():
                mixed[q * size + start] = total.value


def _sweep(queries: Queries, count: Value, paging: Paging, row: Value, head: Value) -> None:
    """Take `count` queries, whose slots follow one another, through the blocks that they can see."""
    code, window = queries.code, queries.window
    values = code.stack(ADDRESS, 2 * PAGES_PER_BLOCK)
    oldest = code.maximum(0, queries.slots[0] - window + 1)
    for block in code.range(oldest // BLOCK, queries.slots[count - 1] // BLOCK + 1):
        pages = [
            paging.page(row, head, block * PAGES_PER_BLOCK + page) for page in range(2 * PAGES_PER_BLOCK)
        ]
        keys = [page[0] for page in pages]
        for index, page in enumerate(pages):
            values[index] = page[1].address()
        for first in code.range(0, count, queries.tile):
            begin = code.maximum(0, queries.slots[first] - window + 1 - block * BLOCK)
            end = code.minimum(BLOCK, queries.slots[first + queries.tile - 1] + 1 - block * BLOCK)
            with code.when(begin < end):
                queries.score(first, keys, keys[PAGES_PER_BLOCK:])
                queries.weigh(first, block * BLOCK)
                queries.mix(first, values, paging.values.element, begin, end, values + PAGES_PER_BLOCK)


def attend(
    code: Code, task: Value, *, q: Pointer, out: Pointer, live: Pointer, rows: Value, scale: Value, window: Value,
    rows_per_task: int, tile: int, vectors: int, **tables: Any,
) -> None:  # fmt: skip
    """One task: one key head, for a few rows. The last rows go first, as they see the most."""
    paging = Paging(**tables)
    heads, sequences, slots = paging.heads, paging.sequences, paging.slots
    queries = Queries(code, heads, rows_per_task * heads.group + tile, tile, vectors, window)
    chunks = (rows + rows_per_task - 1) // rows_per_task
    head, cursor = task // chunks, code.variable((chunks - 1 - task % chunks) * rows_per_task)
    stop = code.minimum(cursor.value + rows_per_task, live_count(live, rows))
    for _ in code.repeat_while(lambda: cursor.value < stop):
        row = cursor.value

        def continues_run(row: Value = row) -> Value:
            other = code.minimum(cursor.value, stop - 1)
            follows = slots[other].equals(slots[row] + (other - row).to(I32)) & paging.is_placed(other)
            return (cursor.value < stop) & sequences[other].equals(sequences[row]) & follows

        def position(index: Value, row: Value = row) -> Value:
            return ((row + index // heads.group) * heads.kv + head) * heads.group + index % heads.group

        cursor.value += 1
        with code.when(paging.is_placed(row)):
            for _ in code.repeat_while(continues_run):
                cursor.value += 1
            count = (cursor.value - row) * heads.group
            for index in code.range(0, (count + tile - 1) // tile * tile):
                source = code.minimum(index, count - 1)  # the last query fills the last tile
                slot = slots[row + source // heads.group].to(I64)
                queries.start(index, q + position(source) * heads.key_size, scale, slot)
            _sweep(queries, count, paging, row, head)
            for index in code.range(0, count):
                queries.finish(index, out + position(index) * heads.value_size)


def paged_attention(
    cpu: Cpu, live: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, pages: KeyValuePages,
    placement: Placement, *, scale: float, window: int,
) -> tuple[jax.Array, KeyValuePages]:  # fmt: skip
    rows, heads = len(q), Heads(k.shape[1], q.shape[1] // k.shape[1], k.shape[2], pages.values.shape[-1])
    keys, values = Output.in_place(pages.keys), Output.in_place(pages.values)
    out = Output((*q.shape[:2], heads.value_size))
    shared = {
        "keys": keys, "values": values, "page_count": Size(pages.keys.shape[1]), "heads": heads,
        "sequences": Input(placement.sequences), "slots": Input(placement.slots),
        "page_table": Input(placement.page_table), "sequence_count": Size(placement.page_table.shape[0]),
        "table_width": Size(placement.page_table.shape[1]), "live": Input(live), "rows": Size(rows),
    }  # fmt: skip
    if rows > len(placement.page_table):  # so some rows share a sequence
        tile = QUERIES_PER_TILE
        rows_per_task = max(1, min(QUERIES_PER_TASK // heads.group, 24))
    else:
        rows_per_task, tile = 1, math.ceil(heads.group / math.ceil(heads.group / QUERIES_PER_TILE))
    writing = Job(write, math.ceil(rows / PAGE_SIZE), k=Input(k), v=Input(pad_to(v)), **shared)
    attending = Job(
        attend, math.ceil(rows / rows_per_task) * heads.kv, q=Input(q), out=out, scale=scale * LOG2_E,
        window=Size(window), rows_per_task=rows_per_task, tile=tile, vectors=cpu.isa.vectors, **shared,
    )  # fmt: skip
    mixed, new_keys, new_values = cpu.launch([[writing], [attending]], [out, keys, values])
    return mixed[..., : v.shape[-1]], KeyValuePages(new_keys, new_values)
