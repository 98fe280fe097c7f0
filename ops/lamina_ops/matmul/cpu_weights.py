"""How the CPU kernel reads weights: a vector holds the same columns of a tile's 16 rows."""

import dataclasses
import functools
from collections.abc import Iterable

from lamina_ops.native.code import F16, F32, I8, I16, LANES, Pointer, Value
from lamina_ops.native.instructions import ACTIVATION_PEAK, InstructionSet
from lamina_ops.quant.formats import Floats, Format, Integers, Quad

STREAM_PREFETCH_BYTES = 4096
RECORD_COLUMNS = 32  # of activations, which one part of a block meets
SUPER_COLUMNS = 256  # of a K-quant's block


@dataclasses.dataclass(frozen=True)
class ByteScheme:
    """How a format's weights meet int8 activations. A weight's byte is its level plus `zero`."""

    group: int
    span: int  # columns that share an activation's scale
    zero: int
    peak: int
    signed: bool
    has_minimums: bool
    integer_scales: bool  # a block's groups are scaled and summed as integers: see `ScaledProducts`

    @classmethod
    def of(cls, format: Format, isa: InstructionSet) -> ByteScheme:
        assert format.codes
        low, high = min(format.codes.levels), max(format.codes.levels)
        signed = high - low > 127 and not isa.takes_unsigned_bytes
        zero, peak = (0, 128) if signed else (-low, high - low)
        # As in llama.cpp, so that no type is rounded more coarsely than it is there.
        span = 256 if format.columns == 256 else 32
        # With a zero point, a group's products must fit a pair of int16 once they are centred.
        fits = not zero or format.group // 2 * max(-low, high) * ACTIVATION_PEAK < 2**15
        floats = [kind.count for kind in (format.scales, format.minimums) if kind]
        is_super_block = format.group_scales and format.columns == SUPER_COLUMNS and max(floats) == 1
        integer_scales = bool(isa.sums_in_pairs and is_super_block and fits)
        return cls(format.group, span, zero, peak, signed, format.minimums is not None, integer_scales)


def first_of_pair(index: int) -> int:
    """A group pairs with the next but one, as one mask or shift turns their bytes into two int16."""
    return index // 2 * 4 + index % 2


class PackedBlock:
    """One block of one tile, decoded in registers."""

    def __init__(self, words: Pointer, format: Format, isa: InstructionSet) -> None:
        self.format, self.isa = format, isa
        self._words, self._loaded = words, dict[int, Value]()
        self._float, self._pair = functools.cache(self._read_float), functools.cache(self._read_pair)

    def bytes(self, quad: int) -> Value:
        """Columns `4 * quad` and the next three, as the bytes of each lane."""
        assert self.format.codes
        return self._bytes(self.format.codes, quad, ByteScheme.of(self.format, self.isa).zero)

    def scale(self, group: int) -> Value:
        return self._for_group(self.format.scales, self.format.group_scales, group)

    def minimum(self, group: int) -> Value:
        assert self.format.minimums
        return self._for_group(self.format.minimums, self.format.group_minimums, group)

    def column(self, index: int) -> Value:
        group = index // self.format.group
        value = self.scale(group)
        if self.format.codes:
            value *= self._integer(self.format.codes, index)
        return value - self.minimum(group) if self.format.minimums else value

    def parts(self) -> Iterable[int]:
        return range(self.format.columns // RECORD_COLUMNS)

    def group_scale(self, group: int) -> Value:
        """As an int16, in both halves of each lane."""
        assert self.format.group_scales
        pair = self._pair(self.format.group_scales, group - group % 4 + group % 2)
        return pair.shuffle([lane - lane % 2 + group % 4 // 2 for lane in range(2 * LANES)])

    def minimum_pair(self, index: int) -> Value:
        """The group minimums of a pair of groups, as int16."""
        assert self.format.group_minimums
        return self._pair(self.format.group_minimums, first_of_pair(index))

    def factor(self, index: int) -> Value:
        """What multiplies the whole block's group scales, or at 1 its group minimums."""
        return self._float(self.format.minimums if index else self.format.scales, 0)

    def _read_pair(self, field: Integers, first: int) -> Value:
        both = self._codes(field.quads[first // 4]).view(I16)
        return (both >> 8 if first % 2 else both & 255) - field.zero

    def _word(self, index: int) -> Value:
        if index not in self._loaded:
            self._loaded[index] = self._words.load(index * LANES)
        return self._loaded[index]

    def _codes(self, quad: Quad) -> Value:
        parts = []
        for bits in quad:
            word, shift = self._word(bits.word), bits.shift - bits.position
            parts.append((word >> shift if shift >= 0 else word << -shift) & bits.mask)
        return functools.reduce(lambda left, right: left | right, parts)

    def _bytes(self, field: Integers, quad: int, zero: int) -> Value:
        codes = self._codes(field.quads[quad])
        if field.table:
            return self.isa.look_up([level + zero for level in field.table], codes)
        assert field.zero - zero in (0, 128)
        return codes if zero == field.zero else codes ^ 0x80808080

    def _integer(self, field: Integers, index: int) -> Value:
        zero = -min(field.levels)
        return ((self._bytes(field, index // 4, zero) >> 8 * (index % 4) & 255) - zero).to(F32)

    def _for_group(self, floats: Floats, integers: Integers | None, group: int) -> Value:
        value = self._float(floats, group * self.format.group * floats.count // self.format.columns)
        return value * self._integer(integers, group) if integers else value

    def _read_float(self, floats: Floats, index: int) -> Value:
        word, shift = floats.locate(index)
        raw = self._word(word) >> shift
        code = raw.code
        match floats.kind:
            case "f32":
                return raw.view(F32)
            case "bf16":
                return (raw << 16).view(F32)
            case "f16":
                return raw.to(I16).view(F16).to(F32)
            case "half-e8m0":
                return (code.maximum(1, raw & 255) - 1 << 23).view(F32)
            case "half-ue4m3":  # a float16 with these bits is 256 times smaller, denormals included
                value = ((raw & 127) << 7).to(I16).view(F16).to(F32) * 128.0
                return code.where((raw & 255).equals(127), 0.0, value)


class PacedBlock(PackedBlock):
    """For AVX2, where decoding a block takes as long as fetching it, and its words overflow the registers."""

    def bytes(self, quad: int) -> Value:
        # Evenly and in order, as prefetches that come together hold up the arithmetic.
        first, last = (index * self.format.words * 4 // self.format.columns for index in (quad, quad + 1))
        for line in range(first, last):
            ((self._words + line * LANES).view(I8) + STREAM_PREFETCH_BYTES).prefetch()
        return super().bytes(quad)

    def _word(self, index: int) -> Value:
        self._words = self._words.disguised()  # to load a word again is cheaper than to spill it
        return self._words.load(index * LANES)
