"""The CPU kernel's inner loop: blocks of weights times a few tokens, with the sums in registers."""

import itertools
from collections.abc import Sequence
from typing import Any

from lamina_ops.matmul.cpu_activations import Records
from lamina_ops.matmul.cpu_panels import Block, UnpackedBlock
from lamina_ops.matmul.cpu_weights import RECORD_COLUMNS, first_of_pair
from lamina_ops.native.code import F32, I16, I32, Pointer, Value, Variable
from lamina_ops.native.instructions import ByteDot, InstructionSet

Cells = dict[tuple[int, int], Variable]  # a sum for each (tile of rows, token)
Places = Sequence[tuple[Pointer, int]]  # each token's record, and its index among that record's tokens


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

    def __init__(
        self, totals: Cells, starts: Sequence[Pointer], records: Records, isa: InstructionSet
    ) -> None:
        """`starts` has the first record of each `records.tokens` of the tokens."""
        self.totals, self.starts, self.records, self.isa = totals, starts, records, isa
        self.code, self.scheme = starts[0].code, records.scheme
        self.spans = {cell: self.code.variable(self.code.full(0.0)) for cell in totals}

    def add(self, blocks: Sequence[Block], first: Value, columns: int) -> None:
        span = self.scheme.span
        for column in range(0, columns, self.scheme.group):
            places = self._places(first // RECORD_COLUMNS + column // RECORD_COLUMNS)
            self._add_group(blocks, places, column)
            if (column + self.scheme.group) % span == 0:
                self._end_span(places)
        if columns < span:
            with self.code.when(((first + columns) % span).equals(0)):
                self._end_span(places)

    def _places(self, record: Value) -> Places:
        starts = [start + record * self.records.size for start in self.starts]
        tokens = 1 + max(token for _, token in self.totals)
        return list(itertools.product(starts, range(self.records.tokens)))[:tokens]

    def _add_group(self, blocks: Sequence[Block], places: Places, column: int) -> None:
        code, scheme, records = self.code, self.scheme, self.records
        tokens, group = range(len(places)), column // scheme.group
        terms = [records.term(*place, column % RECORD_COLUMNS // scheme.group)[0] for place in places]
        starts = [term.splat() if scheme.zero else code.full(0, I32) for term in terms]
        in_order = isinstance(blocks[0], UnpackedBlock)  # packed ones need room to be decoded ahead
        dots = {
            cell: ByteDot(self.isa, starts[cell[1]], scheme.peak, scheme.signed, in_order)
            for cell in self.totals
        }
        for quad in range(column // 4, (column + scheme.group) // 4):
            weights = [block.bytes(quad) for block in blocks]
            for token in tokens:
                four = self.isa.spread_four(records.bytes(*places[token]), quad % (RECORD_COLUMNS // 4))
                for tile, tile_weights in enumerate(weights):
                    dots[tile, token].add(tile_weights, four)
        for tile, block in enumerate(blocks):
            scale, minimum = block.scale(group), block.minimum(group) if scheme.has_minimums else None
            for token in tokens:
                span = self.spans[tile, token]
                span.value = code.fma(dots[tile, token].total().to(F32), scale, span.value)
                if minimum is not None:
                    span.value = code.fma(minimum, terms[token], span.value)

    def _end_span(self, places: Places) -> None:
        for (tile, token), total in self.totals.items():
            span = self.spans[tile, token]
            total.value = self.code.fma(span.value, self.records.step(*places[token])[0], total.value)
            span.value = self.code.full(0.0)


class ScaledProducts(ByteProducts):
    """For blocks whose groups have integer scales, where widening a partial sum can apply one as well.

    A whole block's sum is then exact, and meets floats once.
    """

    def add(self, blocks: Sequence[Any], first: Value, columns: int) -> None:
        code, start, per_record = self.code, first // RECORD_COLUMNS, RECORD_COLUMNS // self.scheme.group
        sums = {cell: code.variable(code.full(0, I32)) for cell in self.totals}
        for part in blocks[0].parts():
            for group in range(per_record):
                self._add_scaled(sums, blocks, self._places(start + part), part, group)
        places = self._places(start)
        for (tile, token), total in self.totals.items():
            span = sums[tile, token].value.to(F32) * blocks[tile].factor(0)
            if self.scheme.has_minimums:
                offsets = code.full(0, I32)
                for index in range(columns // self.scheme.group // 2):
                    record, group = divmod(first_of_pair(index), per_record)
                    pair = self.records.term(*self._places(start + record)[token], group)[0].splat()
                    offsets += self.isa.add_pairs(blocks[tile].minimum_pair(index), pair.view(I16))
                span = code.fma(offsets.to(F32), blocks[tile].factor(1), span)
            total.value = code.fma(span, self.records.step(*places[token])[0], total.value)

    def _add_scaled(self, sums: Cells, blocks: Sequence[Any], places: Places, part: Any, group: int) -> None:
        isa, scheme, records, quads = self.isa, self.scheme, self.records, self.scheme.group // 4
        safe = isa.steps_before_overflow(scheme.peak)
        # A sum that starts from the zero point's term may wrap around on its way, but ends within range.
        room = quads if scheme.zero else min(quads, 1 << safe.bit_length() - 1)
        for first in range(group * quads, (group + 1) * quads, room):
            starts = [records.term(*at, group)[0].splat().view(I16) if scheme.zero else None for at in places]
            partials: dict[tuple[int, int], Any] = {cell: starts[cell[1]] for cell in sums}
            for quad in range(first, first + room):
                weights = [block.bytes(part * (RECORD_COLUMNS // 4) + quad) for block in blocks]
                for token, place in enumerate(places):
                    four = isa.spread_four(records.bytes(*place), quad)
                    for tile, own in enumerate(weights):
                        partials[tile, token] = isa.in_order(
                            isa.dot_step(partials[tile, token], own, four, scheme.signed)
                        )
            scales = [block.group_scale(part * (RECORD_COLUMNS // scheme.group) + group) for block in blocks]
            for (tile, token), total in sums.items():
                total.value = isa.in_order(total.value + isa.add_pairs(partials[tile, token], scales[tile]))
