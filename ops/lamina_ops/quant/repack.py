"""From GGUF's blocks to those of `formats`, without loss."""

import dataclasses
from collections.abc import Callable, Sequence

import gguf
import numpy as np

from lamina_ops.quant.formats import FORMATS

# Takes uint8[GGUF blocks, bytes], and gives the parts of the new block in order, each [GGUF blocks, ...].
Splitter = Callable[[np.ndarray], Sequence[np.ndarray]]

ONE_F16 = np.array([1], np.float16).view(np.uint8)


def _fields(packed: np.ndarray, bits: int) -> np.ndarray:
    """Each integer of each row split into fields of `bits`, the lowest first."""
    shifts = np.arange(0, 8 * packed.itemsize - bits + 1, bits, dtype=packed.dtype)
    return (packed[..., None] >> shifts & 2**bits - 1).reshape(len(packed), -1).astype(np.uint8)


def _pack(codes: np.ndarray, bits: int, run: int) -> np.ndarray:
    """The packing that `formats.plane` describes."""
    levels = codes.astype(np.uint8).reshape(len(codes), -1, 8 // bits, run)
    return sum(levels[:, :, level] << level * bits for level in range(8 // bits)).reshape(len(codes), -1)  # type: ignore[union-attr]


def _word(raw: np.ndarray, byte: int, dtype: type = np.uint16, count: int = 1) -> np.ndarray:
    return raw[:, byte : byte + count * np.dtype(dtype).itemsize].view(dtype)


def _negated(raw: np.ndarray, byte: int) -> np.ndarray:
    return _word(raw, byte) ^ 0x8000


# For each half of Q5's 32 high bits: where those bits go in a plane with runs of 4.
_SPREAD_HIGH_BITS = _pack(
    np.pad(_fields(np.arange(2**16, dtype=np.uint16)[:, None], 1), ((0, 0), (0, 16))), 1, 4
)


def _high_bits(raw: np.ndarray, byte: int) -> np.ndarray:
    table = _SPREAD_HIGH_BITS.view(np.uint32)[:, 0]
    return table[_word(raw, byte)] | table[_word(raw, byte + 2)] << 4


def _q8_0(raw: np.ndarray) -> list[np.ndarray]:
    flipped = raw ^ 0x80  # the whole block at once is much faster than its codes alone
    return [raw[:, :2], flipped[:, 2:]]


def _iq4_xs(raw: np.ndarray) -> list[np.ndarray]:
    scales = _fields(raw[:, 4:8], 4) | _fields(raw[:, 2:4], 2) << 4
    return [raw[:, :2], scales, raw[:, 8:]]


def _tq1_0(raw: np.ndarray) -> list[np.ndarray]:
    unit = raw.copy()
    unit[:, 52:] = ONE_F16
    return [_pack(gguf.dequantize(unit, gguf.GGMLQuantizationType.TQ1_0) + 1, 2, 32), raw[:, 52:]]


@dataclasses.dataclass(frozen=True)
class _Grid:
    """A type whose weights are `d / divisor * (2 * s + 1) * level`. The gguf package walks the grid."""

    name: str
    divisor: int
    read_s: Callable[[np.ndarray], np.ndarray]

    def __call__(self, raw: np.ndarray) -> list[np.ndarray]:
        unit = raw.copy()
        if self.name == "IQ1_M":  # its d is spread over the top 4 bits of four words
            words = _word(unit, 48, count=4)
            d = _pack(words >> 12, 4, 1).view(np.float16)
            words[:] = words & 0x0FFF | _fields(ONE_F16[None], 4).astype(np.uint16) << 12
        else:
            d = _word(raw, 0, np.float16)
            unit[:, :2] = ONE_F16
        s = self.read_s(raw)
        scales = (2 * s + 1).astype(np.uint8).repeat(16 // s.shape[1], axis=1)
        values = gguf.dequantize(unit, gguf.GGMLQuantizationType[self.name]).reshape(-1, 16, 16)
        codes = FORMATS[self.name].codes
        assert codes
        indices = np.searchsorted(codes.table, values * self.divisor / scales[..., None])
        return [d.astype(np.float32) / self.divisor, scales, _pack(indices, 4, 16)]


_GRIDS = (
    _Grid("IQ1_S", 8, lambda raw: _word(raw, 34, count=8) >> 12 & 7),
    _Grid(
        "IQ1_M", 8, lambda raw: _fields(_word(raw, 48, count=4), 3).reshape(-1, 4, 5)[..., :4].reshape(-1, 16)
    ),
    _Grid("IQ2_XXS", 8, lambda raw: raw[:, 9::8] >> 4),
    _Grid("IQ2_XS", 8, lambda raw: _fields(raw[:, 66:], 4)),
    _Grid("IQ2_S", 8, lambda raw: _fields(raw[:, 74:], 4)),
    _Grid("IQ3_XXS", 4, lambda raw: raw[:, 69::4] >> 4),
    _Grid("IQ3_S", 1, lambda raw: _fields(raw[:, 106:], 4)),
)

# Types that are not here keep their bytes as they are.
_SPLITTERS: dict[str, Splitter] = {
    "Q4_0": lambda raw: [raw[:, :2], raw[:, 2:]],
    "Q4_1": lambda raw: [raw[:, :2], _negated(raw, 2), raw[:, 4:]],
    "Q5_0": lambda raw: [raw[:, :2], _high_bits(raw, 2), raw[:, 6:]],
    "Q5_1": lambda raw: [raw[:, :2], _negated(raw, 2), _high_bits(raw, 4), raw[:, 8:]],
    "Q8_0": _q8_0,
    "Q3_K": lambda raw: [raw[:, :108], raw[:, 108:]],
    "Q6_K": lambda raw: [raw[:, :192], raw[:, 192:208] ^ 0x80, raw[:, 208:]],
    "IQ4_NL": lambda raw: [raw[:, :2], raw[:, 2:]],
    "IQ4_XS": _iq4_xs,
    "MXFP4": lambda raw: [raw[:, :1], raw[:, 1:]],
    "TQ1_0": _tq1_0,
    "TQ2_0": lambda raw: [raw[:, :64], raw[:, 64:]],
    **{grid.name: grid for grid in _GRIDS},
}


def repack(rows: np.ndarray, type: gguf.GGMLQuantizationType) -> np.ndarray:
    """uint8[rows, bytes] of GGUF's blocks as uint32[rows, blocks, words]. Columns are padded with zeros."""
    format, (columns, size) = FORMATS[type.name], gguf.GGML_QUANT_SIZES[type]
    merged = format.columns // columns
    if missing := -rows.shape[1] % (merged * size):
        rows = np.pad(rows, ((0, 0), (0, missing)))
    if type.name not in _SPLITTERS:
        return rows.view(np.uint32).reshape(len(rows), -1, format.words)
    raw = rows.reshape(-1, size)
    blocks, start = np.zeros((len(raw) // merged, 4 * format.words), np.uint8), 0
    for part in _SPLITTERS[type.name](raw):
        # As one opaque item, a part is copied in one step and not byte by byte.
        items = part.view(f"V{part.shape[1] * part.itemsize}").reshape(-1, merged)
        length = merged * items.itemsize
        target = blocks[:, start : start + length].view(items.dtype)
        for index in range(merged):
            target[:, index] = items[:, index]
        start += length + -length % 4
    return blocks.view(np.uint32).reshape(len(rows), -1, format.words)
