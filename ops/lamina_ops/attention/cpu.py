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

from lamina_ops.attention.pages import KeyValuePages, Scoring, Sight
from lamina_ops.native.code import ADDRESS, F32, I32, I64, LANES, Code, Pointer, Value
from lamina_ops.native.functions import LOG2_E, exp2, tanh
from lamina_ops.native.launch import Cpu, Input, Job, Output, Size
from lamina_ops.native.rows import pad_to

PAGE_SIZE, PAGES_PER_BLOCK = LANES, 4
BLOCK = PAGES_PER_BLOCK * PAGE_SIZE
QUERIES_PER_TILE = 6
QUERIES_PER_TASK = 96
STACK_BYTES = 320 << 10  # for a task's queries; a thread of XLA's on macOS has 512 KiB in all
LOWEST_PEAK = -1e30  # finite, so that a block with nothing visible changes nothing


@dataclasses.dataclass(frozen=True)
class Heads:
    kv: int
    group: int
    key_size: int
    value_size: int  # padded to whole vectors


@dataclasses.dataclass
class Pools:
    keys: Pointer
    values: Pointer
    page_count: Value
    heads: Heads

    def page(self, head: Value, page: Value) -> tuple[Pointer, Pointer]:
        start = (head * self.page_count + page) * PAGE_SIZE
        return self.keys + start * self.heads.key_size, self.values + start * self.heads.value_size


def _as_stored(value: Value, pool: Pointer) -> Value:
    return value if pool.element == F32 else value.to(pool.element)


def _load(pool: Pointer, offset: Value | int) -> Value:
    return pool.load(offset) if pool.element == F32 else pool.load(offset).to(F32)


def write(
    code: Code, task: Value, *, k: Pointer, v: Pointer, targets: Pointer, rows: Value, **cache: Any
) -> None:
    pools = Pools(**cache)
    heads = pools.heads
    for row in code.range(task * PAGE_SIZE, code.minimum((task + 1) * PAGE_SIZE, rows)):
        slot = targets[row].to(I64)
        for head in code.range(0, code.where(slot >= 0, heads.kv, 0)):
            keys, values = pools.page(head, slot // PAGE_SIZE)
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
        self, code: Code, heads: Heads, capacity: int, tile: int, vectors: int, cap: Value | None
    ) -> None:
        self.code, self.heads, self.tile, self.vectors, self.cap = code, heads, tile, vectors, cap
        self.scaled = code.stack(F32, capacity * heads.key_size)
        self.first, self.last = (
            code.stack(I64, capacity),
            code.stack(I64, capacity),
        )  # the slots that each sees
        self.peaks, self.totals = code.stack(F32, capacity), code.stack(F32, capacity * LANES)
        self.mixed = code.stack(F32, capacity * heads.value_size)
        self.weights, self.fades = code.stack(F32, tile * BLOCK), code.stack(F32, tile)

    def start(self, index: Value, query: Pointer, scale: Value, sink: Value | None) -> None:
        size, zeros = self.heads.key_size, self.code.full(0.0)
        for start in range(0, size, LANES):
            self.scaled[index * size + start] = query.load(start, min(LANES, size - start)) * scale
        self.peaks[index] = LOWEST_PEAK if sink is None else sink * LOG2_E
        self.totals[index * LANES] = self.code.full(0.0 if sink is None else 1 / LANES)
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
            low, high = ((bound[index] - block_start).to(I32) for bound in (self.first, self.last))
            scores = []
            for start in range(0, BLOCK, LANES):
                score, offsets = weights.load(start), code.constant(range(start, start + LANES), I32)
                score = score if self.cap is None else self.cap * tanh(score / self.cap)
                scores.append(code.where((offsets >= low) & (offsets <= high), score, -math.inf))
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


def _sweep(queries: Queries, count: Value, pools: Pools, head: Value, table: Pointer) -> None:
    """Take `count` queries, none of which sees less far than the one before, through their blocks."""
    code, values = queries.code, queries.code.stack(ADDRESS, 2 * PAGES_PER_BLOCK)
    final = queries.last[count - 1]
    for block in code.range(queries.first[0] // BLOCK, final // BLOCK + 1):
        # This block's pages, then the next one's to prefetch.
        entries = [
            code.minimum(block * PAGES_PER_BLOCK + n, final // PAGE_SIZE) for n in range(2 * PAGES_PER_BLOCK)
        ]
        pages = [pools.page(head, table[entry].to(I64)) for entry in entries]
        keys = [page[0] for page in pages]
        for index, page in enumerate(pages):
            values[index] = page[1].address()
        for first in code.range(0, count, queries.tile):
            begin = code.maximum(0, queries.first[first] - block * BLOCK)
            end = code.minimum(BLOCK, queries.last[first + queries.tile - 1] + 1 - block * BLOCK)
            with code.when(begin < end):
                queries.score(first, keys, keys[PAGES_PER_BLOCK:])
                queries.weigh(first, block * BLOCK)
                queries.mix(first, values, pools.values.element, begin, end, values + PAGES_PER_BLOCK)


def attend(
    code: Code, task: Value, *, q: Pointer, out: Pointer, sinks: Pointer | None, scale: Value,
    cap: Value | None, sequences: Pointer, first: Pointer, last: Pointer, page_table: Pointer,
    table_width: Value, rows: Value, rows_per_task: int, tile: int, vectors: int, **cache: Any,
) -> None:  # fmt: skip
    """One task: one key head, for a few rows. The last rows go first, as they see the most."""
    pools = Pools(**cache)
    heads = pools.heads
    queries = Queries(code, heads, rows_per_task * heads.group + tile, tile, vectors, cap)
    chunks = (rows + rows_per_task - 1) // rows_per_task
    head, cursor = task // chunks, code.variable((chunks - 1 - task % chunks) * rows_per_task)
    stop = code.minimum(cursor.value + rows_per_task, rows)

    def continues_run() -> Value:
        this, before = code.minimum(cursor.value, stop - 1), cursor.value - 1
        # With no gap between what two rows see, no slot that was never written is read.
        follows = (
            (last[this] >= last[before]) & (first[this] >= first[before]) & (first[this] <= last[before] + 1)
        )
        return (cursor.value < stop) & sequences[this].equals(sequences[before]) & follows

    def position(row: Value, index: Value) -> Value:
        return ((row + index // heads.group) * heads.kv + head) * heads.group + index % heads.group

    for _ in code.repeat_while(lambda: cursor.value < stop):
        row = cursor.value
        cursor.value += 1
        with code.when(last[row] >= 0):
            for _ in code.repeat_while(continues_run):
                cursor.value += 1
            count = (cursor.value - row) * heads.group
            for index in code.range(0, (count + tile - 1) // tile * tile):
                source = code.minimum(index, count - 1)  # the last query fills the last tile
                sink = None if sinks is None else sinks[head * heads.group + source % heads.group]
                queries.start(index, q + position(row, source) * heads.key_size, scale, sink)
                queries.first[index] = first[row + source // heads.group].to(I64)
                queries.last[index] = last[row + source // heads.group].to(I64)
            _sweep(queries, count, pools, head, page_table + sequences[row].to(I64) * table_width)
            for index in code.range(0, count):
                queries.finish(index, out + position(row, index) * heads.value_size)


def rows_that_fit(group: int, pages: KeyValuePages) -> int:
    """How many rows' queries a task can hold. With none, this kernel cannot run."""
    query_bytes = 4 * (pages.keys.size + pages.values.padded_size + 2 * LANES)
    return max(0, STACK_BYTES // query_bytes - QUERIES_PER_TILE) // group


def paged_attention(
    cpu: Cpu, q: jax.Array, k: jax.Array, v: jax.Array, pages: KeyValuePages, sight: Sight,
    sinks: jax.Array | None, *, scoring: Scoring,
) -> tuple[jax.Array, KeyValuePages]:  # fmt: skip
    rows, group = len(q), q.shape[1] // k.shape[1]
    heads = Heads(k.shape[1], group, k.shape[2], pages.values.padded_size)
    keys, values = Output.in_place(pages.keys.data), Output.in_place(pages.values.data)
    out = Output((*q.shape[:2], heads.value_size))
    cache = {"keys": keys, "values": values, "page_count": Size(keys.shape[1]), "heads": heads}
    if rows > len(sight.page_table):  # so some rows share a sequence
        rows_per_task, tile = (
            max(1, min(QUERIES_PER_TASK // group, 24, rows_that_fit(group, pages))),
            QUERIES_PER_TILE,
        )
    else:
        rows_per_task, tile = 1, math.ceil(group / math.ceil(group / QUERIES_PER_TILE))
    writing = Job(
        write, math.ceil(rows / PAGE_SIZE),
        k=Input(k), v=Input(pad_to(v)), targets=Input(sight.targets), rows=Size(rows), **cache,
    )  # fmt: skip
    attending = Job(
        attend, math.ceil(rows / rows_per_task) * heads.kv, q=Input(q), out=out, rows=Size(rows),
        sinks=None if sinks is None else Input(sinks), scale=scoring.scale * LOG2_E,
        cap=scoring.soft_cap * LOG2_E if scoring.soft_cap else None,
        sequences=Input(sight.sequences), first=Input(sight.first), last=Input(sight.last),
        page_table=Input(sight.page_table), table_width=Size(sight.page_table.shape[1]),
        rows_per_task=rows_per_task, tile=tile, vectors=cpu.isa.vectors, **cache,
    )  # fmt: skip
    mixed, *written = cpu.launch([[writing], [attending]], [out, keys, values])
    return mixed[..., : v.shape[-1]], jax.tree.unflatten(jax.tree.structure(pages), written)
