"""Quantized matmul on the CPU.

Each lane sums one output, over the columns in order. However the work is tiled, and whichever thread does
it, that order is the same, and so are the bits. With a few tokens, memory is the limit, and weights go
from it straight through the registers. With more, they are unpacked once into a panel in the L1 cache.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from lamina_ops.matmul.cpu_activations import Records, round_row
from lamina_ops.matmul.cpu_panels import Block, UnpackedBlock, UnpackedSuperBlock
from lamina_ops.matmul.cpu_products import ByteProducts, Cells, FloatProducts, ScaledProducts
from lamina_ops.matmul.cpu_weights import (
    RECORD_COLUMNS,
    STREAM_PREFETCH_BYTES,
    SUPER_COLUMNS,
    ByteScheme,
    PacedBlock,
    PackedBlock,
)
from lamina_ops.native.code import F32, I8, I64, LANES, Code, Pointer, Value
from lamina_ops.native.instructions import InstructionSet
from lamina_ops.native.launch import Cpu, Input, Job, Output, Size
from lamina_ops.native.rows import live_count, pad_to, row_job
from lamina_ops.quant.formats import Format
from lamina_ops.quant.matrix import QuantizedMatrix

VECTOR_BYTES = 4 * LANES  # also a cache line
TOKENS_PER_TILE, TOKENS_PER_TASK = 4, 256
PANEL_BYTES = 24 << 10
PANEL_PREFETCH_LINES = 3  # for each tile, in each turn of the inner loop


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The sums that stay in registers: `tiles` of 16 rows, by `tokens`."""

    tiles: int
    tokens: int
    unpacks: bool

    @classmethod
    def choose(cls, tokens: int, format: Format, scheme: ByteScheme | None, isa: InstructionSet) -> Tiling:
        narrow = min(tokens, TOKENS_PER_TILE)
        if scheme is None:  # a float sum is one long chain of dependent steps, so several run side by side
            return cls(isa.vectors, narrow, unpacks=tokens > narrow or format.codes is not None)
        if tokens <= (8 if isa.vectors > 1 else 4):
            return cls(1, tokens, unpacks=False)
        return cls(min(isa.vectors, 3), narrow, unpacks=True)  # each cell takes two registers

    @property
    def sizes(self) -> list[int]:
        """The counts of tokens with code of their own, to spare padding. Streamed code is long."""
        if self.unpacks:
            return list(range(1, self.tokens + 1))
        return [self.tokens * 3 // 4, self.tokens] if self.tokens >= 4 else [self.tokens]


@dataclasses.dataclass
class Slab:
    """`tiling.tiles` tiles of the matrix from `tile` on, by a task's tokens."""

    words: Pointer
    x: Pointer
    tiles: Value
    blocks: Value
    format: Format
    scheme: ByteScheme | None
    tiling: Tiling
    isa: InstructionSet
    tile: Value
    first_token: Value
    token_count: Value
    sources: Pointer | None = None  # each token's row of x, if they are not in order. Records then hold one.

    def __post_init__(self) -> None:
        self.code, tiling = self.words.code, self.tiling
        self.width, self.block_size = self.blocks * self.format.columns, self.format.words * LANES
        self._sums = self.code.stack(F32, (TOKENS_PER_TASK + tiling.tokens) * tiling.tiles * LANES)
        for index in self.code.range(0, (self.token_count + tiling.tokens) * tiling.tiles):
            self._sums[index * LANES] = self.code.full(0.0)

    def sums(self, token: Value, tile: int) -> Pointer:
        return self._sums + (token * self.tiling.tiles + tile) * LANES

    def tile_index(self, tile: Value | int) -> Value:
        return self.code.minimum(self.tile + tile, self.tiles - 1)  # past the end, the last is done again

    def block(self, tile: Value | int, index: Value | int) -> Pointer:
        return self.words + (self.tile_index(tile) * self.blocks + index) * self.block_size

    def run(self) -> None:
        if self.tiling.unpacks:
            self._run_panels()
        else:
            self._stream()

    def store(self, token: Value, out: Pointer, *addends: Pointer | None) -> None:
        """Write a token's sums in its row of the result, plus the same outputs of other rows."""
        for index in range(self.tiling.tiles):
            at = self.tile_index(index) * LANES
            out[at] = sum((row.load(at) for row in addends if row), self.sums(token, index).load())

    def _stream(self) -> None:
        starts = [self.block(tile, 0) for tile in range(self.tiling.tiles)]

        def read(index: Value) -> list[Block]:
            blocks = [start + index * self.block_size for start in starts]
            if self.isa.sums_in_pairs and self.scheme and self.format.columns == SUPER_COLUMNS:
                return [PacedBlock(block, self.format, self.isa) for block in blocks]
            for block in blocks:
                # A loop, because the same prefetches unrolled gave as little as half the speed on Zen 5.
                for line in self.code.range(0, self.block_size, LANES):
                    ((block + line).view(I8) + STREAM_PREFETCH_BYTES).prefetch()
            return [PackedBlock(block, self.format, self.isa) for block in blocks]

        self._sweep(self.code.value(0), self.blocks, self.format.columns, read)

    def _run_panels(self) -> None:
        code, tiles = self.code, self.tiling.tiles
        whole = self.scheme if self.scheme and self.scheme.integer_scales else None
        columns, vectors = (UnpackedSuperBlock if whole else UnpackedBlock).size(self.scheme)
        parts = self.format.columns // columns
        capacity = max(1, PANEL_BYTES // (parts * tiles * vectors * VECTOR_BYTES))
        panel = code.stack(F32, capacity * parts * tiles * vectors * LANES)
        starts = [self.block(tile, 0).view(I8) for tile in range(tiles)]
        ahead = code.variable(0)

        def unpacked(index: Value, tile: Value | int) -> Any:
            own = panel + (index * tiles + tile) * (vectors * LANES)
            return UnpackedSuperBlock(own, whole, prefetch) if whole else UnpackedBlock(own, self.scheme)

        def prefetch() -> None:
            for start, line in itertools.product(starts, range(PANEL_PREFETCH_LINES)):
                (start + ahead.value + line * VECTOR_BYTES).prefetch()
            ahead.value += pace

        def read(index: Value) -> list[Block]:
            if not whole:  # a whole block prefetches at each of its parts
                prefetch()
            return [unpacked(index, tile) for tile in range(tiles)]

        for first in code.range(0, self.blocks, capacity):
            count = code.minimum(capacity, self.blocks - first)
            for tile in code.range(0, tiles):
                for index in code.range(0, count):
                    packed = PackedBlock(self.block(tile, first + index), self.format, self.isa)
                    for part in range(parts):
                        unpacked(index * parts + part, tile).fill(packed, part * columns)
            # While this panel is used, the next one's words arrive at an even pace, or the next slab's.
            following = code.where(first + count < self.blocks, first + count, self.blocks * tiles)
            sweeps = (self.token_count + self.tiling.tokens - 1) // self.tiling.tokens
            turns = sweeps * count * (self.format.columns // min(columns, RECORD_COLUMNS))
            pace = code.minimum(
                PANEL_PREFETCH_LINES * VECTOR_BYTES, code.value(4 * capacity * self.block_size) // turns + 1
            )
            ahead.value = 4 * self.block_size * following
            self._sweep(first * self.format.columns, count * parts, columns, read)

    def _sweep(
        self, start: Value, count: Value, columns: int, read: Callable[[Value], Sequence[Block]]
    ) -> None:
        """Add to every token's sums the products of `count` blocks of `columns`, from column `start` on."""
        code, most = self.code, self.tiling.tokens

        def sweep(token: Value, tokens: int) -> None:
            cells = itertools.product(range(self.tiling.tiles), range(tokens))
            totals = {(tile, t): code.variable(self.sums(token + t, tile).load()) for tile, t in cells}
            products = self._products(totals, token, tokens)
            for index in code.range(0, count):
                products.add(read(index), start + index * columns, columns)
            for (tile, t), total in totals.items():
                self.sums(token + t, tile)[0] = total.value

        for token in code.range(0, self.token_count, most):
            needed = code.minimum(most, self.token_count - token)
            for fewer, tokens in itertools.pairwise([0, *self.tiling.sizes]):
                with code.when((needed > fewer) & (needed <= tokens)):
                    sweep(token, tokens)

    def _products(self, totals: Cells, token: Value, tokens: int) -> ByteProducts | FloatProducts:
        rows = [self.first_token + self.code.minimum(token + t, self.token_count - 1) for t in range(tokens)]
        if self.sources:
            rows = [self.sources[row].to(I64) for row in rows]
        if self.scheme is None:
            return FloatProducts(totals, [self.x + row * self.width for row in rows])
        records = Records(self.scheme, 1 if self.sources else self.tiling.tokens)
        runs = rows if self.sources else [(self.first_token + token) // records.tokens]
        starts = [self.x + run * (self.width // RECORD_COLUMNS) * records.size for run in runs]
        kind = ScaledProducts if self.scheme.integer_scales else ByteProducts
        return kind(totals, starts, records, self.isa)


def multiply(
    code: Code, task: Value, *, out: Pointer, add: Pointer | None, bias: Pointer | None, live: Pointer,
    tokens: Value, tiles_per_task: Value, tiles: Value, tiling: Tiling, **matrix: Any,
) -> None:  # fmt: skip
    """One task: a run of the matrix's tiles, by up to TOKENS_PER_TASK tokens."""
    row_tasks = (tiles + tiles_per_task - 1) // tiles_per_task
    first_tile, first_token = task % row_tasks * tiles_per_task, task // row_tasks * TOKENS_PER_TASK
    token_count = code.minimum(TOKENS_PER_TASK, live_count(live, tokens) - first_token)
    last_tile = code.where(token_count > 0, code.minimum(first_tile + tiles_per_task, tiles), 0)
    for tile in code.range(first_tile, last_tile, tiling.tiles):
        slab = Slab(
            **matrix, tiles=tiles, tiling=tiling, tile=tile, first_token=first_token, token_count=token_count
        )
        slab.run()
        for token in code.range(0, token_count):
            at = (first_token + token) * tiles * LANES
            slab.store(token, out + at, add and add + at, bias)


def matmul(
    cpu: Cpu, live: jax.Array, x: jax.Array, matrices: tuple[QuantizedMatrix, ...], add: jax.Array | None,
    biases: tuple[jax.Array | None, ...], *, exact: bool,
) -> tuple[jax.Array, ...]:  # fmt: skip
    tokens, live_input = len(x), Input(live)
    # Each task that starts costs a stall on memory, and the last to end leaves the other threads idle.
    words_per_task = sum(matrix.words.size for matrix in matrices) / (
        cpu.threads * (4 if tokens <= 32 else 16)
    )
    roundings: dict[tuple[Records, int], tuple[Job, Output]] = {}
    products, outputs = [], []
    for matrix, bias in zip(matrices, biases, strict=True):
        format, (tiles, blocks, *_) = matrix.format, matrix.words.shape
        scheme = ByteScheme.of(format, cpu.isa) if format.codes and not exact else None
        tiling = Tiling.choose(max(tokens, 1), format, scheme, cpu.isa)
        activations: Input | Output = Input(padded := pad_to(x, format.columns))
        if scheme:
            key = Records(scheme, tiling.tokens), padded.shape[1]
            _, activations = roundings.setdefault(key, _rounding(padded, key[0], live_input))
        tiles_per_task = math.ceil(tiles * words_per_task / matrix.words.size / tiling.tiles) * tiling.tiles
        outputs.append(Output((tokens, tiles * LANES)))
        products.append(Job(
            multiply, math.ceil(tiles / tiles_per_task) * math.ceil(tokens / TOKENS_PER_TASK),
            words=Input(matrix.words), x=activations, out=outputs[-1], live=live_input,
            add=None if add is None else Input(pad_to(add)),
            bias=None if bias is None else Input(pad_to(bias)),
            tokens=Size(tokens), tiles=Size(tiles), blocks=Size(blocks), tiles_per_task=Size(tiles_per_task),
            format=format, scheme=scheme, tiling=tiling, isa=cpu.isa,
        ))  # fmt: skip
    results = cpu.launch([[job for job, _ in roundings.values()], products], outputs)
    return tuple(result[:, : matrix.shape[0]] for result, matrix in zip(results, matrices, strict=True))


def _rounding(x: jax.Array, records: Records, live: Input) -> tuple[Job, Output]:
    rounded = Output(
        (math.ceil(len(x) / records.tokens), x.shape[1] // RECORD_COLUMNS, records.size), np.int8
    )
    arguments = {"x": Input(x), "rounded": rounded, "columns": Size(x.shape[1]), "records": records}
    return row_job(round_row, x.shape, live, **arguments), rounded
