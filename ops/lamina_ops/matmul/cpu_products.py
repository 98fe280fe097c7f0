"""The CPU kernel's inner loop: blocks of weights times a few tokens, with the sums in registers."""

from collections.abc import Sequence

from lamina_ops.matmul.cpu_activations import RECORD_COLUMNS, Records
from lamina_ops.matmul.cpu_weights import Block, UnpackedBlock
from lamina_ops.native.code import F32, I32, Pointer, Value, Variable
from lamina_ops.native.instructions import ByteDot, InstructionSet

Cells = dict[tuple[int, int], Variable]  # a sum for each (tile of rows, token)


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
            record = (
                self.first_record + (first // RECORD_COLUMNS + column // RECORD_COLUMNS) * self.records.size
            )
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
        in_order = isinstance(blocks[0], UnpackedBlock)  # packed ones need room to be decoded ahead
        dots = {
            cell: ByteDot(self.isa, starts[cell[1]], scheme.peak, scheme.signed, in_order)
            for cell in self.totals
        }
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
