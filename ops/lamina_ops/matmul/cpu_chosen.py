"""Rows times the matrices that they choose from a stack, on the CPU, with the plain matmul's bits.

A pair is a row with one of its choices. The first stage sorts the pairs into batches that share a matrix,
while each row of x is rounded once. The second runs each batch with the tiling for its size. Rows are read
and written where they lie, so nothing is gathered or scattered.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lamina_ops.matmul.cpu import TOKENS_PER_TASK, Slab, Tiling
from lamina_ops.matmul.cpu_activations import Records, round_row
from lamina_ops.matmul.cpu_weights import RECORD_COLUMNS, ByteScheme
from lamina_ops.matmul.grouping import group_of
from lamina_ops.native.code import I32, I64, LANES, Code, Pointer, Value
from lamina_ops.native.launch import Cpu, Input, Job, Output, Size
from lamina_ops.native.rows import live_count, pad_to, row_job
from lamina_ops.quant.matrix import QuantizedMatrix

BATCH_FIELDS = (
    3  # the matrix, the first of its sorted pairs, and their count. The list starts with its length.
)
MATRIX_COST = 3  # reading a matrix takes about as long as multiplying this many rows by it
MANY = 16  # rows that get the widest tiling whose tiles are not mostly empty


def _is_within(choice: Value, count: Value) -> Value:
    return (choice >= 0) & (choice < count)


def _sort(
    code: Code, task: Value, *, choices: Pointer, live: Pointer, rows: Value, each: Value, sharing: Value,
    count: Value, cursors: Pointer, batches: Pointer, pairs: Pointer, sources: Pointer,
) -> None:  # fmt: skip
    """A counting sort. `sharing` pairs in a row have one row of x."""

    def chosen() -> Iterator[tuple[Value, Value]]:
        for pair in code.range(0, live_count(live, rows) * each):
            with code.when(_is_within(matrix := choices[pair].to(I64), count)):
                yield pair, matrix

    for matrix in code.range(0, count):
        cursors[matrix] = 0
    for _, matrix in chosen():
        cursors[matrix] += 1
    start, length = code.variable(0), code.variable(0)
    for matrix in code.range(0, count):
        end = start.value + cursors[matrix].to(I64)
        for first in code.range(start.value, end, TOKENS_PER_TASK):
            for index, field in enumerate((matrix, first, code.minimum(TOKENS_PER_TASK, end - first))):
                batches[1 + length.value * BATCH_FIELDS + index] = field.to(I32)
            length.value += 1
        cursors[matrix], start.value = start.value.to(I32), end
    batches[0] = length.value.to(I32)
    for pair, matrix in chosen():
        place = cursors[matrix].to(I64)
        pairs[place], sources[place] = pair.to(I32), (pair // sharing).to(I32)
        cursors[matrix] += 1


def _round_rows(code: Code, row: Value, *, each: Value, **arguments: Any) -> None:
    for index in code.range(row * each, (row + 1) * each):
        round_row(code, index, **arguments)


def _clear_unchosen(
    code: Code, row: Value, *, choices: Pointer, each: Value, count: Value, out: Pointer, width: Value
) -> None:
    for pair in code.range(row * each, (row + 1) * each):
        with code.when(_is_within(choices[pair].to(I64), count).equals(0)):
            for at in code.range(pair * width, (pair + 1) * width, LANES):
                out[at] = code.full(0.0)


def _multiply(
    code: Code, task: Value, *, shares: Value, batches: Pointer, fewest: Value, most: Value, pairs: Pointer,
    words: Pointer, bias: Pointer | None, out: Pointer, tiles: Value, tiling: Tiling, **matrix: Any,
) -> None:  # fmt: skip
    """One of `shares` equal parts of the work of the batches that have from `fewest` to `most` pairs."""

    def own_batches() -> Iterator[list[Value]]:
        for index in code.range(0, batches[0].to(I64)):
            fields = [batches[1 + index * BATCH_FIELDS + field].to(I64) for field in range(BATCH_FIELDS)]
            with code.when((fields[-1] >= fewest) & (fields[-1] <= most)):
                yield fields

    slabs, total, done = (tiles + tiling.tiles - 1) // tiling.tiles, code.variable(0), code.variable(0)
    for *_, size in own_batches():
        total.value += slabs * (size + MATRIX_COST)
    bounds = [total.value * index // shares for index in (task, task + 1)]
    for chosen, first, size in own_batches():
        cost, width = size + MATRIX_COST, tiles * LANES
        start, stop = (
            (code.clamp(bound - done.value, 0, slabs * cost) + cost - 1) // cost for bound in bounds
        )
        done.value += slabs * cost
        own_words = words + chosen * width * matrix["blocks"] * matrix["format"].words
        for tile in code.range(start * tiling.tiles, stop * tiling.tiles, tiling.tiles):
            slab = Slab(
                own_words,
                **matrix,
                tiles=tiles,
                tiling=tiling,
                tile=tile,
                first_token=first,
                token_count=size,
            )
            for token in code.range(0, size):  # the results lie far apart, and would each wait on memory
                for index in range(tiling.tiles):
                    (out + (pairs[first + token].to(I64) * width + (tile + index) * LANES)).prefetch()
            slab.run()
            for token in code.range(0, size):
                slab.store(token, out + pairs[first + token].to(I64) * width, bias and bias + chosen * width)


def _sizes(rows: int, scheme: ByteScheme | None) -> list[tuple[int, int, int]]:
    """The fewest and most pairs in a batch for each tiling, and the number that it is chosen for.

    The largest come first, so that short tasks end the stage. The largest that `rows` need takes all above.
    """
    limits = [limit for limit in ((1, 2, 4) if scheme else (1,)) if limit < 2 * rows]
    limits += [MANY] * (rows > limits[-1])
    fewest, most = [1, *(limit + 1 for limit in limits[:-1])], [*limits[:-1], TOKENS_PER_TASK]
    return list(zip(fewest, most, limits, strict=True))[::-1]


def chosen_matmuls(
    cpu: Cpu, live: jax.Array, x: jax.Array, stacks: tuple[QuantizedMatrix, ...], choices: jax.Array,
    biases: tuple[jax.Array | None, ...], *, exact: bool,
) -> tuple[jax.Array, ...]:  # fmt: skip
    (rows, each), count, live_input = choices.shape, len(stacks[0].words), Input(live)
    choosing = {"choices": Input(choices), "each": Size(each), "count": Size(count)}
    most_batches = count + choices.size // TOKENS_PER_TASK
    lengths = choices.size, choices.size, 1 + BATCH_FIELDS * most_batches, count
    pairs, sources, batches, cursors = (Output((length,), np.int32) for length in lengths)
    preparations = [Job(
        _sort, 1, **choosing, live=live_input, rows=Size(rows), sharing=Size(each // x.shape[1]),
        cursors=cursors, batches=batches, pairs=pairs, sources=sources,
    )]  # fmt: skip
    roundings: dict[tuple[ByteScheme, int], tuple[Job, Output]] = {}
    products, outputs = [], []
    tasks = math.ceil(cpu.threads * (4 if rows <= 2 else 16) / len(stacks))
    for stack, bias in zip(stacks, biases, strict=True):
        format, (_, tiles, blocks, *_) = stack.format, stack.words.shape
        scheme = ByteScheme.of(format, cpu.isa) if format.codes and not exact else None
        activations: Input | Output = Input(padded := pad_to(x, format.columns))
        if scheme:
            _, activations = roundings.setdefault(
                (scheme, padded.shape[2]), _rounding(padded, scheme, live_input)
            )
        # Flat, as XLA would copy it to reshape it for an op that works in place.
        outputs.append(out := Output((rows, each * tiles * LANES)))
        preparations.append(
            row_job(
                _clear_unchosen, choices.shape, live_input, **choosing, out=out, width=Size(tiles * LANES)
            )
        )
        arguments = {"words": Input(stack.words), "bias": None if bias is None else Input(pad_to(bias))}
        products += [
            Job(
                _multiply, tasks, **arguments, x=activations, out=out, batches=batches, pairs=pairs,
                sources=sources, fewest=Size(fewest), most=Size(most), shares=Size(tasks), tiles=Size(tiles),
                blocks=Size(blocks), format=format, scheme=scheme, isa=cpu.isa,
                tiling=Tiling.choose(size, format, scheme, cpu.isa),
            )
            for fewest, most, size in _sizes(rows, scheme)
        ]  # fmt: skip
    results = cpu.launch([preparations + [job for job, _ in roundings.values()], products], outputs)
    return tuple(y.reshape(rows, each, -1)[..., : s.shape[0]] for y, s in zip(results, stacks, strict=True))


def grouped_matmul(
    cpu: Cpu, x: jax.Array, stack: QuantizedMatrix, offsets: jax.Array, *, exact: bool
) -> jax.Array:
    if not len(x):
        return jnp.zeros((0, stack.shape[0]), jnp.float32)
    rows = jnp.arange(len(x))
    choices = jnp.where((rows >= offsets[0]) & (rows < offsets[-1]), group_of(rows, offsets), -1)
    arrays = jnp.int32(len(x)), x[:, None], (stack,), choices[:, None], (None,)
    return chosen_matmuls(cpu, *arrays, exact=exact)[0][:, 0]


def _rounding(x: jax.Array, scheme: ByteScheme, live: Input) -> tuple[Job, Output]:
    (rows, each, columns), records = x.shape, Records(scheme, 1)
    rounded = Output((rows * each, columns // RECORD_COLUMNS, records.size), np.int8)
    arguments = {"x": Input(x), "rounded": rounded, "columns": Size(columns), "records": records}
    return row_job(_round_rows, x.shape, live, each=Size(each), **arguments), rounded
