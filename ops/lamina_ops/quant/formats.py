"""Where each number of a block lies, and what it means. Kernels are generated from these descriptions.

A block is a run of 32-bit words that holds some columns of one row. A weight is

    scale * group_scale * level - minimum * group_minimum

where the level is a code less its zero point, or the code's entry in a table. Only the scale is required:
a float matrix is one with a scale for every weight. Codes keep GGUF's bit layout, so that loading
is little more than a copy.
"""

import dataclasses
from typing import Literal, NamedTuple

FloatKind = Literal["f32", "f16", "bf16", "half-e8m0", "half-ue4m3"]
FLOAT_BITS: dict[FloatKind, int] = {"f32": 32, "f16": 16, "bf16": 16, "half-e8m0": 8, "half-ue4m3": 8}


class Bits(NamedTuple):
    """The same bits of each of a word's 4 bytes, and their position in the 4 integers that they go to."""

    word: int
    shift: int
    width: int
    position: int = 0

    @property
    def mask(self) -> int:
        return (2**self.width - 1) * 0x01010101 << self.position


Quad = tuple[Bits, ...]  # 4 consecutive integers


@dataclasses.dataclass(frozen=True)
class Integers:
    quads: tuple[Quad, ...]
    zero: int = 0
    table: tuple[int, ...] = ()

    @property
    def levels(self) -> tuple[int, ...]:
        """What each code stands for."""
        bits = sum(part.width for part in self.quads[0])
        return self.table or tuple(range(-self.zero, 2**bits - self.zero))


@dataclasses.dataclass(frozen=True)
class Floats:
    """Floats that share a block's columns equally."""

    kind: FloatKind
    byte: int
    count: int = 1

    def locate(self, index: int) -> tuple[int, int]:
        """A float's word, and its shift in that word."""
        return divmod(8 * self.byte + index * FLOAT_BITS[self.kind], 32)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Format:
    name: str
    columns: int
    words: int
    scales: Floats
    codes: Integers | None = None
    minimums: Floats | None = None
    group_scales: Integers | None = None
    group_minimums: Integers | None = None

    def __post_init__(self) -> None:
        if self.minimums and self.codes and min(self.codes.levels):
            raise ValueError(f"{self.name}: with minimums, the lowest level must be 0")

    @property
    def group(self) -> int:
        """How many weights share a scale: 16 or 32, or 1 in a float matrix."""
        if self.group_scales:
            return self.columns // (4 * len(self.group_scales.quads))
        return min(32, self.columns // self.scales.count)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return _by_name, (self.name,)  # formats are compared by identity, so a copy must be the same one


def _by_name(name: str) -> Format:
    return FORMATS[name]


def plane(word: int, bits: int, run: int, count: int = 256, position: int = 0) -> list[Bits]:
    """GGUF's usual packing: `run` integers fill the low bits of `run` bytes, the next ones the bits above."""
    parts = []
    for index in range(0, count, 4):
        stretch, level = divmod(index // run, 8 // bits)
        parts.append(Bits(word + (stretch * run + index % run) // 4, level * bits, bits, position))
    return parts


def integers(*planes: list[Bits], zero: int = 0, table: tuple[int, ...] = ()) -> Integers:
    return Integers(tuple(zip(*planes, strict=True)), zero, table)


def _symmetric(*magnitudes: int) -> tuple[int, ...]:
    levels = (*(-magnitude for magnitude in reversed(magnitudes)), *magnitudes)
    return levels + levels[-1:] * (16 - len(levels))


def _small_blocks(name: str, bits: int, minimums: bool) -> Format:
    """Q4_0 to Q5_1, two blocks of 32 at a time so that their float16 scales fill a word."""
    header, high_words = 1 + minimums, 2 * (bits - 4)
    planes = [plane(header + high_words, 4, 16, 64), plane(header, 1, 4, 64, position=4)][: bits - 3]
    codes = integers(*planes, zero=0 if minimums else 2 ** (bits - 1))
    offsets = Floats("f16", 4, 2) if minimums else None
    return Format(name, 64, header + high_words + 8, Floats("f16", 0, 2), codes, offsets)


def _with_six_bit_groups(name: str, words: int, codes: Integers) -> Format:
    """Q4_K and Q5_K, whose 8 group scales and 8 group minimums share three words."""
    scales = Integers(((Bits(1, 0, 6),), (Bits(3, 0, 4), Bits(1, 6, 2, position=4))))
    minimums = Integers(((Bits(2, 0, 6),), (Bits(3, 4, 4), Bits(2, 6, 2, position=4))))
    return Format(name, 256, words, Floats("f16", 0), codes, Floats("f16", 2), scales, minimums)


def _grid(name: str, *magnitudes: int) -> Format:
    """A type that indexes a grid of vectors, widened to 4-bit codes."""
    codes = integers(plane(5, 4, 16), table=_symmetric(*magnitudes))
    return Format(name, 256, 37, Floats("f32", 0), codes, group_scales=integers(plane(1, 8, 4, 16)))


_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # doubled; the scales are halved
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TERNARY = integers(plane(0, 2, 32), zero=1)
_Q2_K_GROUPS = plane(0, 4, 16, 32)

FORMATS = {
    format.name: format
    for format in (
        Format("F32", 8, 8, Floats("f32", 0, 8)),
        Format("F16", 16, 8, Floats("f16", 0, 16)),
        Format("BF16", 16, 8, Floats("bf16", 0, 16)),
        _small_blocks("Q4_0", 4, minimums=False),
        _small_blocks("Q4_1", 4, minimums=True),
        _small_blocks("Q5_0", 5, minimums=False),
        _small_blocks("Q5_1", 5, minimums=True),
        Format("Q8_0", 64, 17, Floats("f16", 0, 2), integers(plane(1, 8, 4, 64), zero=128)),
        Format(
            "Q2_K", 256, 21, Floats("f16", 80), integers(plane(4, 2, 32)), Floats("f16", 82),
            group_scales=integers(_Q2_K_GROUPS[:4]), group_minimums=integers(_Q2_K_GROUPS[4:]),
        ),
        Format(
            "Q3_K", 256, 28, Floats("f16", 108),
            integers(plane(8, 2, 32), plane(0, 1, 32, position=2), zero=4),
            group_scales=integers(plane(24, 4, 8, 16), plane(26, 2, 4, 16, position=4), zero=32),
        ),
        _with_six_bit_groups("Q4_K", 36, integers(plane(4, 4, 32))),
        _with_six_bit_groups("Q5_K", 44, integers(plane(12, 4, 32), plane(4, 1, 32, position=4))),
        Format(
            "Q6_K", 256, 53, Floats("f16", 208),
            integers(plane(0, 4, 64), plane(32, 2, 32, position=4), zero=32),
            group_scales=integers(plane(48, 8, 4, 16), zero=128),
        ),
        Format("IQ4_NL", 64, 9, Floats("f16", 0, 2), integers(plane(1, 4, 16, 64), table=_IQ4)),
        Format(
            "IQ4_XS", 256, 35, Floats("f16", 0), integers(plane(3, 4, 16), table=_IQ4),
            group_scales=integers(plane(1, 8, 4, 8), zero=32),
        ),
        Format("MXFP4", 128, 17, Floats("half-e8m0", 0, 4), integers(plane(1, 4, 16, 128), table=_E2M1)),
        Format("NVFP4", 64, 9, Floats("half-ue4m3", 0, 4), integers(plane(1, 4, 8, 64), table=_E2M1)),
        *(Format(name, 256, 17, Floats("f16", 64), _TERNARY) for name in ("TQ1_0", "TQ2_0")),
        *(_grid(name, 1, 7, 9) for name in ("IQ1_S", "IQ1_M")),
        *(_grid(name, 8, 25, 43) for name in ("IQ2_XXS", "IQ2_XS", "IQ2_S")),
        _grid("IQ3_XXS", 4, 12, 20, 28, 36, 44, 52, 62),
        _grid("IQ3_S", 1, 3, 5, 7, 9, 11, 13, 15),
    )
}  # fmt: skip
