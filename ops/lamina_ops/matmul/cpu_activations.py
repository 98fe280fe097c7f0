"""Activations rounded to int8 for the CPU kernel.

The tokens of a register tile lie together, in records of 32 columns. A record holds, for each token:
32 bytes, a term for each group of weights, and the step between the bytes' values. The term is the
group's sum, ready to cancel the weights' zero point (an int32) or to meet their minimum (a float32).
With integer scales it is a pair of int16: the sums for the two halves of a lane, or for two groups.
"""

import dataclasses
import functools
import operator

from lamina_ops.matmul.cpu_weights import RECORD_COLUMNS, ByteScheme
from lamina_ops.native.code import F32, I8, I16, I32, LANES, Code, Pointer, Value
from lamina_ops.native.functions import round_to_integer
from lamina_ops.native.instructions import ACTIVATION_PEAK

SMALLEST_PEAK = 1e-35  # so that a span of zeros divides safely


@dataclasses.dataclass(frozen=True)
class Records:
    scheme: ByteScheme
    tokens: int

    @property
    def size(self) -> int:
        return self.tokens * (RECORD_COLUMNS + 4 * (RECORD_COLUMNS // self.scheme.group) + 4)

    def bytes(self, record: Pointer, token: Value | int) -> Pointer:
        return record + token * RECORD_COLUMNS

    def term(self, record: Pointer, token: Value | int, group: int) -> Pointer:
        is_float = self.scheme.has_minimums and not self.scheme.integer_scales
        terms = (record + self.tokens * RECORD_COLUMNS).view(F32 if is_float else I32)
        return terms + (token + (group + 1) * self.tokens)

    def step(self, record: Pointer, token: Value | int) -> Pointer:
        return (record + self.tokens * RECORD_COLUMNS).view(F32) + token


def round_row(
    code: Code, row: Value, *, x: Pointer, rounded: Pointer, columns: Value, records: Records
) -> None:
    scheme, token = records.scheme, row % records.tokens
    first = rounded + row // records.tokens * (columns // RECORD_COLUMNS) * records.size
    for column in code.range(0, columns, scheme.span):
        values = [(x + (row * columns + column)).load(start) for start in range(0, scheme.span, LANES)]
        # Compared as integers, a NaN is the largest size, and so reaches the result through the step.
        sizes = [value.view(I32) & 0x7FFFFFFF for value in values]
        peak = code.maximum(SMALLEST_PEAK, functools.reduce(code.maximum, sizes).max().view(F32))
        step, inverse = peak * (1 / ACTIVATION_PEAK), float(ACTIVATION_PEAK) / peak
        groups: list[tuple[Pointer, Value]] = []
        for index in range(scheme.span // RECORD_COLUMNS):
            record = first + (column // RECORD_COLUMNS + index) * records.size
            halves = [round_to_integer(value * inverse) for value in values[2 * index : 2 * index + 2]]
            for half, integers in enumerate(halves):
                records.bytes(record, token)[half * LANES] = integers.to(I8)
            records.step(record, token)[0] = step
            for group, integers in enumerate(halves if scheme.group == LANES else [halves[0] + halves[1]]):
                groups.append((records.term(record, token, group), integers))
        _write_terms(groups, scheme)


def _write_terms(groups: list[tuple[Pointer, Value]], scheme: ByteScheme) -> None:
    """Each of a span's groups has a place for its term, and its integers."""
    for index, (term, integers) in enumerate(groups):
        if not scheme.integer_scales:
            term[0] = (0 - integers.sum()).to(F32) if scheme.has_minimums else integers.sum() * -scheme.zero
        elif scheme.has_minimums:
            groups[index & ~2][0].view(I16)[index % 4 // 2] = (0 - integers.sum()).to(I16)
        elif scheme.zero:
            four = functools.reduce(operator.add, integers.split(4))
            term[0] = ((four.shuffle([0, 2]) + four.shuffle([1, 3])) * -scheme.zero).to(I16)
