"""Weights decoded once into a panel on the stack, for many tokens to use."""

from collections.abc import Callable, Iterator

from lamina_ops.matmul.cpu_weights import RECORD_COLUMNS, SUPER_COLUMNS, ByteScheme, PackedBlock
from lamina_ops.native.code import F32, I16, I32, LANES, Pointer, Value


class UnpackedBlock:
    """A few columns of one tile."""

    def __init__(self, vectors: Pointer, scheme: ByteScheme | None) -> None:
        self.vectors, self.scheme = vectors, scheme

    @staticmethod
    def size(scheme: ByteScheme | None) -> tuple[int, int]:
        """A block's columns, and the vectors that they take."""
        return (32, 8 + 32 // scheme.group * (1 + scheme.has_minimums)) if scheme else (4, 4)

    def fill(self, packed: PackedBlock, first_column: int) -> None:
        columns, _ = self.size(self.scheme)
        if self.scheme is None:
            values = [packed.column(first_column + index) for index in range(columns)]
        else:
            values = [packed.bytes(first_column // 4 + quad) for quad in range(8)]
            for group in range(first_column // self.scheme.group, (first_column + 32) // self.scheme.group):
                values += [
                    packed.scale(group),
                    *([packed.minimum(group)] if self.scheme.has_minimums else []),
                ]
        for index, value in enumerate(values):
            self.vectors[index * LANES] = value

    def bytes(self, quad: int) -> Value:
        return self.column(quad).view(I32)

    def scale(self, group: int) -> Value:
        assert self.scheme
        return self.column(8 + group * (1 + self.scheme.has_minimums))

    def minimum(self, group: int) -> Value:
        return self.column(9 + 2 * group)

    def column(self, index: int) -> Value:
        return self.vectors.load(index * LANES)


class UnpackedSuperBlock:
    """A whole block with integer scales. `each_part` is called as each part of it is used."""

    def __init__(self, vectors: Pointer, scheme: ByteScheme, each_part: Callable[[], None]) -> None:
        self.vectors, self._each_part = vectors, each_part
        self._groups, self._factors = SUPER_COLUMNS // scheme.group, 1 + scheme.has_minimums
        self._pairs = self._groups // 2 * scheme.has_minimums

    @staticmethod
    def size(scheme: ByteScheme | None) -> tuple[int, int]:
        assert scheme
        groups = SUPER_COLUMNS // scheme.group
        return SUPER_COLUMNS, SUPER_COLUMNS // 4 + groups + 1 + scheme.has_minimums * (groups // 2 + 1)

    def fill(self, packed: PackedBlock, first_column: int) -> None:
        fields = (
            (packed.bytes, SUPER_COLUMNS // 4), (packed.group_scale, self._groups),
            (packed.minimum_pair, self._pairs), (packed.factor, self._factors),
        )  # fmt: skip
        for place, value in enumerate(read(index) for read, count in fields for index in range(count)):
            self.vectors[place * LANES] = value

    def parts(self) -> Iterator[Value]:
        for part in self.vectors.code.range(0, SUPER_COLUMNS // RECORD_COLUMNS):
            self._each_part()
            yield part

    def bytes(self, quad: Value | int) -> Value:
        return self.vectors.load(quad * LANES).view(I32)

    def group_scale(self, group: Value | int) -> Value:
        return self.bytes(SUPER_COLUMNS // 4 + group).view(I16)

    def minimum_pair(self, index: int) -> Value:
        return self.group_scale(self._groups + index)

    def factor(self, index: int) -> Value:
        return self.minimum_pair(self._pairs + index).view(F32)


Block = PackedBlock | UnpackedBlock
