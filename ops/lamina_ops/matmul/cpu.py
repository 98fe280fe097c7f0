"""Quantized matmul on the CPU.

Each lane sums one output, over the columns in order. However the work is tiled, and whichever thread does
it, that order is the same, and so are the bits. With a few tokens, memory is the limit, and weights go
from it straight through the registers. With more, they are unpacked once into a panel in the L1 cache.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from lamina_ops.matmul.cpu_activations import RECORD_COLUMNS, Records, round_row
from lamina_ops.matmul.cpu_weights import Block, ByteScheme, PackedBlock, UnpackedBlock
from lamina_ops.native.code import F32, I8, I32, LANES, Code, Pointer, Value, Variable
from lamina_ops.native.instructions import ByteDot, InstructionSet
from lamina_ops.native.launch import Cpu, Input, Job, Output, Size
from lamina_ops.native.rows import live_count, pad_to, row_job
from lamina_ops.quant.formats import Format
from lamina_ops.quant.matrix import QuantizedMatrix
import os
E = lambda k, d: int(os.environ.get(k, d))

TOKENS_PER_TILE = E("TT", 4)
TOKENS_PER_TASK = E("TPT", 256)
PANEL_BYTES = E("PB", 24) << 10
PREFETCH_BYTES = E("PF", 2048)
TASKS_PER_THREAD = E("TASKS", 4)

Cells = dict[tuple[int, int], Variable]  # a sum for each (tile of rows, token)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The sums that stay in registers: `tiles` of 16 rows, by `tokens`."""

    tiles: int
    tokens: int
    unpacks: bool

    @classmethod
    def choose(cls, tokens: int, format: Format, scheme: ByteScheme | None, isa: InstructionSet) -> "Tiling":
        if tokens > E("DIRECT", 4) or (format.codes and not scheme):
            return cls(E("R", isa.vectors), min(tokens, TOKENS_PER_TILE), unpacks=True)
        # A float sum is one long chain of dependent steps, so several must run side by side.
        return cls(E("DR", 1) if scheme else isa.vectors, min(tokens, E("DT", 4)), unpacks=False)


class FloatProducts:
    """Multiplies blocks of weights by float32 activations."""

    def __init__(self, totals: Cells, rows: Sequence[Pointer]) -> None:
        self.totals, self.rows = totals, rows

    def add(self, blocks: Sequence[Block], first: Value, columns: int) -> None:
        for column in range(columns):
            weights = [block.column(column) for block in blocks]
            activations = [(row + first)[column] for row in self.rows]
            for (tile, token), total in self.totals.items():
                total.value = first.code.fma(weights[tile], activations[token], total.value)


class ByteProducts:
    """Multiplies blocks of weights by int8 activations: exactly within a group, in floats across groups."""

    def __init__(self, totals: Cells, first_record: Pointer, records: Records, isa: InstructionSet) -> None:
        self.totals, self.first_record, self.records, self.isa = totals, first_record, records, isa
        self.code, self.scheme = first_record.code, records.scheme
        self.spans = {cell: self.code.variable(self.code.full(0.0)) for cell in totals}

    def add(self, blocks: Sequence[Block], first: Value, columns: int) -> None:
        span = self.scheme.span
        for column in range(0, columns, self.scheme.group):
            record = self.first_record + (first // RECORD_COLUMNS + column // RECORD_COLUMNS) * self.records.size
            self._add_group(blocks, record, column)
            if (column + self.scheme.group) % span == 0:
                self._end_span(record)
        if columns < span:
            with self.code.when(((first + columns) % span).equals(0)):
                self._end_span(record)

    def _add_group(self, blocks: Sequence[Block], record: Pointer, column: int) -> None:
        code, scheme, records = self.code, self.scheme, self.records
        tokens, group = range(records.tokens), column // scheme.group
        terms = [records.term(record, token, column % RECORD_COLUMNS // scheme.group)[0] for token in tokens]
        starts = [term.splat() if scheme.zero else code.full(0, I32) for term in terms]
        dots = {cell: ByteDot(self.isa, starts[cell[1]], scheme.peak, scheme.signed) for cell in self.totals}
        for quad in range(column // 4, (column + scheme.group) // 4):
            weights = [block.bytes(quad) for block in blocks]
            for token in tokens:
                four = self.isa.spread_four(records.bytes(record, token), quad % (RECORD_COLUMNS // 4))
                for tile, tile_weights in enumerate(weights):
                    dots[tile, token].add(tile_weights, four)
        for tile, block in enumerate(blocks):
            scale, minimum = block.scale(group), block.minimum(group) if scheme.has_minimums else None
            for token in tokens:
                span = self.spans[tile, token]
                span.value = code.fma(dots[tile, token].total().to(F32), scale, span.value)
                if minimum is not None:
                    span.value = code.fma(minimum, terms[token], span.value)

    def _end_span(self, record: Pointer) -> None:
        for (tile, token), total in self.totals.items():
            span = self.spans[tile, token]
            total.value = self.code.fma(span.value, self.records.step(record, token)[0], total.value)
            span.value = self.code.full(0.0)


def multiply(
    code: Code, task: Value, *, words: Pointer, x: Pointer, out: Pointer, add: Pointer | None, live: Pointer,
    tokens: Value, tiles: Value, blocks: Value, tiles_per_task: Value,
    format: Format, scheme: ByteScheme | None, tiling: Tiling, isa: InstructionSet,
) -> None:  # fmt: skip
    """One task: a run of the matrix's tiles, by up to TOKENS_PER_TASK tokens."""
    row_tasks = (tiles + tiles_per_task - 1) // tiles_per_task
    first_tile, first_token = task % row_tasks * tiles_per_task, task // row_tasks * TOKENS_PER_TASK
    token_count = code.minimum(TOKENS_PER_TASK, live_count(live, tokens) - first_token)
    last_tile = code.where(token_count > 0, code.minimum(first_tile + tiles_per_task, tiles), 0)
    width, block_size = blocks * format.columns, format.words * LANES
    cells = list(itertools.product(range(tiling.tiles), range(tiling.tokens)))
    partials = code.stack(F32, (TOKENS_PER_TASK + tiling.tokens) * tiling.tiles * LANES)

    def partial(token: Value, tile: int) -> Pointer:
        return partials + (token * tiling.tiles + tile) * LANES

    def sweep(start: Value, stop: Value, columns: int, read: Callable[[Value, Value], list[Block]], size) -> None:
        """Add the products over columns `start` to `stop` to every token's partial sums."""
        for token in code.range(0, token_count, tiling.tokens):
            totals = {(r, t): code.variable(partial(token + t, r).load()) for r, t in cells}
            products: ByteProducts | FloatProducts
            if scheme:
                records = Records(scheme, tiling.tokens)
                offset = (first_token + token) // tiling.tokens * (width // RECORD_COLUMNS) * records.size
                products = ByteProducts(totals, x + offset, records, isa)
            else:
                rows = [first_token + code.minimum(token + t, token_count - 1) for t in range(tiling.tokens)]
                products = FloatProducts(totals, [x + row * width for row in rows])
            for index in code.range(0, (stop - start) // columns):
                products.add(read(index, token), start + index * columns, columns)
            for (r, t), total in totals.items():
                partial(token + t, r)[0] = total.value

    for tile in code.range(first_tile, last_tile, tiling.tiles):
        # Past the matrix's end, the last tile is computed again.
        indices = [code.minimum(tile + r, tiles - 1) for r in range(tiling.tiles)]
        packed = [words + index * blocks * block_size for index in indices]
        for index in code.range(0, (token_count + tiling.tokens) * tiling.tiles):
            partials[index * LANES] = code.full(0.0)

        if tiling.unpacks:
            columns, vectors = UnpackedBlock.size(scheme)
            per_block = format.columns // columns
            chunk = max(1, PANEL_BYTES // (per_block * tiling.tiles * vectors * 4 * LANES))
            panel = code.stack(F32, chunk * per_block * tiling.tiles * vectors * LANES)

            def unpacked(index: Value, r: Value | int) -> UnpackedBlock:
                return UnpackedBlock(panel + (index * tiling.tiles + r) * (vectors * LANES), scheme)

            for first in code.range(0, blocks, chunk):
                count = code.minimum(chunk, blocks - first)
                for r in code.range(0, tiling.tiles):
                    source = words + (code.minimum(tile + r, tiles - 1) * blocks + first) * block_size
                    for block in code.range(0, count):
                        reader = PackedBlock(source + block * block_size, format, isa)
                        for part in range(per_block):
                            unpacked(block * per_block + part, r).fill(reader, part * columns)
                following = code.where(first + count < blocks, first + count, blocks * tiling.tiles) * block_size
                steps = count * per_block * ((token_count + tiling.tokens - 1) // tiling.tokens)
                NP = E("NP", 2)
                stride = code.minimum(64 * NP, (chunk * block_size * 4 + steps - 1) // steps)
                ahead = code.variable(following * 4)

                def read(index: Value, token: Value) -> list[Block]:
                    for pointer in packed:
                        for n in range(NP):
                            (pointer.view(I8) + ahead.value + 64 * n).prefetch(E("LOC", 2))
                    ahead.value += stride
                    return [unpacked(index, r) for r in range(tiling.tiles)]

                sweep(first * format.columns, (first + count) * format.columns, columns, read, 0)
        else:

            def read(index: Value, token: Value) -> list[Block]:
                starts = [pointer + index * block_size for pointer in packed]
                for start, word in itertools.product(starts, range(format.words)):
                    if PREFETCH_BYTES:
                        (start + (word * LANES + PREFETCH_BYTES // 4)).prefetch(E("DLOC", 3))
                return [PackedBlock(start, format, isa) for start in starts]

            sweep(code.value(0), width, format.columns, read, 0)

        for token in code.range(0, token_count):
            for r, index in enumerate(indices):
                at = ((first_token + token) * tiles + index) * LANES
                total = partial(token, r).load()
                out[at] = total if add is None else total + add.load(at)


def matmul(
    cpu: Cpu, live: jax.Array, x: jax.Array, matrices: tuple[QuantizedMatrix, ...], add: jax.Array | None,
    *, exact: bool,
) -> tuple[jax.Array, ...]:  # fmt: skip
    tokens, live_input = len(x), Input(live)
    roundings: dict[tuple[Records, int], Job] = {}
    products, outputs = [], []
    for matrix in matrices:
        format, (tiles, blocks, *_) = matrix.format, matrix.words.shape
        scheme = ByteScheme.of(format, cpu.isa) if format.codes and not exact else None
        tiling, width = Tiling.choose(tokens, format, scheme, cpu.isa), blocks * format.columns
        activations: Input | Output = Input(pad_to(x, format.columns))
        if scheme:
            records = Records(scheme, tiling.tokens)
            if (records, width) not in roundings:
                shape = (math.ceil(tokens / tiling.tokens), width // RECORD_COLUMNS, records.size)
                roundings[records, width] = row_job(
                    round_row, x.shape, live_input,
                    x=activations, rounded=Output(shape, np.int8), columns=Size(width), records=records,
                )  # fmt: skip
            activations = roundings[records, width].variables["rounded"]
        share = matrix.words.size / sum(other.words.size for other in matrices)
        row_tasks = share * cpu.threads * TASKS_PER_THREAD * (4 if tokens > 32 else 1)
        tiles_per_task = math.ceil(tiles / max(1, row_tasks) / tiling.tiles) * tiling.tiles
        outputs.append(Output((tokens, tiles * LANES)))
        products.append(Job(
            multiply, math.ceil(tiles / tiles_per_task) * math.ceil(tokens / TOKENS_PER_TASK),
            words=Input(matrix.words), x=activations, out=outputs[-1], live=live_input,
            add=None if add is None else Input(pad_to(add)),
            tokens=Size(tokens), tiles=Size(tiles), blocks=Size(blocks), tiles_per_task=Size(tiles_per_task),
            format=format, scheme=scheme, tiling=tiling, isa=cpu.isa,
        ))  # fmt: skip
    results = cpu.launch([list(roundings.values()), products], outputs)
    return tuple(result[:, : matrix.shape[0]] for result, matrix in zip(results, matrices, strict=True))
