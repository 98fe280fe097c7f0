"""A matrix that stays in its quantized form."""

import dataclasses
import math

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from lamina_ops.quant.decode import decode
from lamina_ops.quant.formats import FORMATS, Format
from lamina_ops.quant.repack import repack

TILE = 16  # rows whose words are interleaved, so that a vector holds one word of each
CHUNK_BYTES = 1 << 19  # repacked at a time, to stay in the processor's cache


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedMatrix:
    """A pytree of one array. Splitting its first axis splits the rows, and its second the columns."""

    words: UInt32[Array, "tiles blocks words tile"]
    format: Format = dataclasses.field(metadata={"static": True})
    padding: tuple[int, int] = dataclasses.field(metadata={"static": True})  # rows and columns of zeros

    @classmethod
    def from_gguf(
        cls, rows: np.ndarray, type: gguf.GGMLQuantizationType, out: np.ndarray | None = None
    ) -> "QuantizedMatrix":
        """From uint8[rows, bytes] of GGUF blocks. On the CPU it lives in `out`, zeroed bytes, if given."""
        format, (_, columns) = FORMATS[type.name], gguf.quant_shape_from_byte_shape(rows.shape, type)
        shape = cls.words_shape(format, len(rows), columns)
        words = np.zeros(shape, np.uint32) if out is None else out.view(np.uint32).reshape(shape)
        step = max(1, CHUNK_BYTES // (TILE * rows.shape[1]))
        for tile in range(0, len(words), step):
            chunk = repack(rows[tile * TILE : (tile + step) * TILE], type)
            if missing := -len(chunk) % TILE:
                chunk = np.pad(chunk, ((0, missing), (0, 0), (0, 0)))
            words[tile : tile + step] = np.moveaxis(chunk.reshape(-1, TILE, *shape[1:3]), 1, -1)
        return cls(jax.device_put(words, may_alias=True), format, (-len(rows) % TILE, -columns % format.columns))

    @staticmethod
    def words_shape(format: Format, rows: int, columns: int) -> tuple[int, int, int, int]:
        return math.ceil(rows / TILE), math.ceil(columns / format.columns), format.words, TILE

    @property
    def shape(self) -> tuple[int, int]:
        tiles, blocks, _, tile = self.words.shape[-4:]
        return tiles * tile - self.padding[0], blocks * self.format.columns - self.padding[1]

    def dequantize(self) -> Float[Array, "rows columns"]:
        rows = jnp.moveaxis(self.words, -1, 1).reshape(-1, *self.words.shape[1:3])
        return self._decode(rows[: self.shape[0]])

    def take(self, rows: Int[Array, " *count"]) -> Float[Array, "*count columns"]:
        """Some rows, as in an embedding lookup. One outside the matrix is NaN."""
        tile = self.words.shape[-1]
        values = self._decode(self.words[rows // tile, :, :, rows % tile])
        return jnp.where(((rows >= 0) & (rows < self.shape[0]))[..., None], values, jnp.nan)

    def _decode(self, rows: jax.Array) -> jax.Array:
        return decode(rows, self.format).reshape(*rows.shape[:-2], -1)[..., : self.shape[1]]
