"""One GGUF file, read without trusting any number in it."""

import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from lamina.loading.checkpoint import Checkpoint
from lamina.loading.mapped_file import MappedFile
from lamina.loading.tensor import MappedTensor, Tensor

MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 16
MAX_STRING_BYTES = 1 << 27
MAX_ARRAY_ITEMS = 1 << 24  # over all of a file's arrays
MAX_NAME_LENGTH = 256
MAX_DIMENSIONS = 4
MAX_DIMENSION = (1 << 31) - 1

_HEADER = struct.Struct("<4sIQQ")
_LENGTH = struct.Struct("<Q")


def read_gguf(path: Path) -> Checkpoint:
    file = MappedFile(path)
    try:
        reader = _Reader(file)
    except ValueError as error:  # an unknown value type, a bad alignment, a name that is not UTF-8
        raise file.error(f"damaged GGUF metadata: {error}") from None
    metadata = {key: _value(field) for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    file.release(0, min(reader.data_start, file.size))
    numbers = [key for key in metadata if reader.fields[key].types[-1] != GGUFValueType.STRING]
    number_types = {key: reader.fields[key].parts[-1].dtype.str for key in numbers}
    return Checkpoint(str(path), metadata, reader.mapped_tensors, [path], number_types)


def _value(field: gguf.ReaderField) -> Any:
    if field.types[0] == GGUFValueType.ARRAY:
        return field.parts[-1].tolist()
    if field.types[0] == GGUFValueType.STRING:
        return field.parts[-1].tobytes().decode(errors="replace")
    return field.contents()


class _Reader(gguf.GGUFReader):
    """Adds bounds and limits, and reads an array in one piece: the base class makes two for each string."""

    def __init__(self, file: MappedFile) -> None:
        self.file = file
        self.mapped_tensors: dict[str, Tensor] = {}
        self._array_items = 0
        self._check_header()
        super().__init__(file.path)

    def _check_header(self) -> None:
        start = self.file.contents[: _HEADER.size]
        if not b"GGUF".startswith(start[:4]):
            raise self.file.error(f"not a GGUF file: it starts with {start[:8]!r}")
        self.file.require(_HEADER.size, "the header")
        _, version, tensor_count, key_count = _HEADER.unpack(start)
        if version and not version & 0xFFFF:
            raise self.file.error("big-endian GGUF files are not supported")
        if version not in gguf.READER_SUPPORTED_VERSIONS:
            known = " and ".join(map(str, gguf.READER_SUPPORTED_VERSIONS))
            raise self.file.error(f"GGUF version {version} is not supported, only {known}")
        self._limit(tensor_count, MAX_TENSORS, "tensors")
        self._limit(key_count, MAX_KEYS, "metadata keys")

    def _limit(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            raise self.file.error(f"damaged: it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _integer(self, offset: int, dtype: type[np.integer]) -> int:
        return int(self._get(offset, dtype)[0])

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        size = int(count) * np.dtype(dtype).itemsize
        self.file.require(offset + size, "the metadata")
        return self.file.view(offset, size).view(dtype)

    def _get_str(self, offset: int) -> tuple[np.ndarray, np.ndarray]:
        self._limit(self._integer(offset, np.uint64), MAX_STRING_BYTES, "bytes in a string")
        return super()._get_str(offset)

    def _push_field(self, field: gguf.ReaderField, skip_sum: bool = False) -> int:
        if field.name in self.fields:
            raise self.file.error(f"duplicate metadata key {field.name:.80}")
        return super()._push_field(field, skip_sum)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[np.ndarray], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        item_type = GGUFValueType(self._integer(orig_offs, np.uint32))
        if item_type == GGUFValueType.ARRAY:
            raise self.file.error("nested metadata arrays are not supported")
        count = self._integer(orig_offs + 4, np.uint64)
        self._array_items = self._limit(self._array_items + count, MAX_ARRAY_ITEMS, "array items")
        start = orig_offs + 12
        if item_type == GGUFValueType.STRING:
            items, end = self._strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[item_type], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY, item_type]

    def _strings(self, offset: int, count: int) -> tuple[np.ndarray, int]:
        contents, last, unpack = self.file.contents, self.file.size - _LENGTH.size, _LENGTH.unpack_from
        self.file.require(offset + count * _LENGTH.size, "the metadata")
        strings = []
        for _ in range(count):
            size = unpack(contents, offset)[0] if offset <= last else 0
            if size > MAX_STRING_BYTES or offset + size > last:
                self._get_str(offset)  # raises, with the cause
            start = offset + 8
            offset = start + size
            # Some old vocabularies hold raw bytes, and llama.cpp loads them.
            strings.append(contents[start:offset].decode("utf-8", "replace"))
        return np.array(strings, object), offset

    def _get_tensor_info_field(self, orig_offs: int) -> gguf.ReaderField:
        after_name = orig_offs + sum(part.nbytes for part in self._get_str(orig_offs))
        self._limit(self._integer(after_name, np.uint32), MAX_DIMENSIONS, "dimensions in a tensor")
        return super()._get_tensor_info_field(orig_offs)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.data_start = end = int(start_offs)
        tensors = [self._tensor(field) for field in fields]
        for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
            if tensor.offset < end or tensor.offset % int(self.alignment):
                raise self.file.error(f"damaged: tensor {tensor.name} overlaps another or is misaligned")
            end = tensor.offset + tensor.nbytes
            self.file.require(end, f"tensor {tensor.name}")
        for tensor in tensors:
            if self.mapped_tensors.setdefault(tensor.name, tensor) is not tensor:
                raise self.file.error(f"duplicate tensor {tensor.name}")

    def _tensor(self, field: gguf.ReaderField) -> MappedTensor:
        name = field.name
        self._limit(len(name), MAX_NAME_LENGTH, "characters in a tensor's name")
        dimensions, (type_id,), (offset,) = (part.tolist() for part in field.parts[3:])
        shape = tuple(reversed(dimensions)) or (1,)
        if not all(0 < size <= MAX_DIMENSION for size in shape):
            raise self.file.error(f"damaged: tensor {name} claims the shape {shape}")
        if type_id not in gguf.GGML_QUANT_SIZES:
            raise self.file.error(f"tensor {name} has the unknown type {type_id}")
        type = GGMLQuantizationType(type_id)
        block = gguf.GGML_QUANT_SIZES[type][0]
        if shape[-1] % block:
            raise self.file.error(
                f"tensor {name} has rows of {shape[-1]}, no multiple of {type.name}'s block of {block}"
            )
        return MappedTensor(name, type, shape, self.file, self.data_start + offset)
