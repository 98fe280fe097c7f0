"""Keys and tensors as a GGUF file, which appears whole or not at all."""

import contextlib
import os
import struct
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, Keys

from lamina.errors import LaminaError
from lamina.home import expanded
from lamina.loading.key_types import typed
from lamina.loading.settings import file_error
from lamina.loading.tensor import Tensor

# They describe how the file that the keys came from was laid out.
_LAYOUT_KEYS = ("split.", Keys.General.ALIGNMENT)


@dataclass(frozen=True, eq=False)
class _ArrayTensor(Tensor):
    values: np.ndarray = field(repr=False)

    @classmethod
    def of(cls, name: str, values: Any) -> Tensor:
        half = values.dtype == np.float16
        values = np.ascontiguousarray(values, np.float16 if half else np.float32)
        return cls(name, GGMLQuantizationType.F16 if half else GGMLQuantizationType.F32, values.shape, values)

    def read_rows(self, rows: range) -> np.ndarray:
        return self.values.reshape(self.row_count, -1)[rows.start : rows.stop].view(np.uint8)

    def release_rows(self, rows: range) -> None:
        pass


def write_gguf(
    path: str | os.PathLike[str],
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Any],
    *,
    overwrite: bool = False,
    sources: Iterable[Path] = (),
    advance: Callable[[int], object] = lambda size: None,
) -> Path:
    """Write a GGUF file, a few megabytes at a time.

    `metadata` holds Python values, which get the types that llama.cpp expects, or NumPy values, which keep
    theirs. A tensor is a `Tensor`, or an array, which is stored as F32 unless it is float16. None of
    `sources` is ever replaced. `advance` is told of each run of tensors' bytes that is written.
    """
    target = check_target(path, overwrite=overwrite, sources=sources)
    stored = {name: t if isinstance(t, Tensor) else _ArrayTensor.of(name, t) for name, t in tensors.items()}
    writer = gguf.GGUFWriter(None, metadata.get(Keys.General.ARCHITECTURE, ""))
    for key, value in metadata.items():
        # The gguf package cannot write an empty list, and to readers it says what no key says.
        is_empty = isinstance(value, list | tuple | np.ndarray) and len(value) == 0
        if key != Keys.General.ARCHITECTURE and not key.startswith(_LAYOUT_KEYS) and not is_empty:
            writer.add_key_value(key, *typed(key, value))
    for name, tensor in stored.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, tensor.type)

    with drafted(target, overwrite) as draft, contextlib.closing(writer):
        writer.write_header_to_file(draft)
        try:
            writer.write_kv_data_to_file()
        except (struct.error, OverflowError, UnicodeError) as error:
            raise file_error(target, f"GGUF cannot store one of the metadata's values: {error}") from None
        writer.write_ti_data_to_file()
        assert writer.fout
        (file,) = writer.fout
        writer.write_padding(file, file.tell())
        for tensor in stored.values():
            for rows in tensor.chunks():
                advance(file.write(np.ascontiguousarray(tensor.read_rows(rows)).data))
            writer.write_padding(file, tensor.nbytes)
        file.flush()
        os.fsync(file.fileno())
    return target


def check_target(path: str | os.PathLike[str], *, overwrite: bool, sources: Iterable[Path] = ()) -> Path:
    """Refuse a path that `write_gguf` would, before the work that precedes writing."""
    if not isinstance(path, str | os.PathLike) or path == "" or "\0" in str(path):
        raise LaminaError(f"the output must be the path of a file, not {path!r:.60}")
    if "://" in str(path):
        raise file_error(path, "the output must be a local or mounted file, not a URL")
    target = expanded(path)
    with _writing(target):
        if str(path).endswith(os.sep) or (target.exists() and not target.is_file()):
            raise file_error(path, "the output must be a regular file, such as model.gguf")
        if target.exists() and any(source.exists() and target.samefile(source) for source in sources):
            raise file_error(target, "will not overwrite a file that the output is made from")
        if not overwrite and os.path.lexists(target):
            raise file_error(target, "the file exists; overwrite=True or --overwrite replaces it")
    return target


@contextlib.contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise file_error(target, f"cannot write it: {error.strerror or error}") from error


@contextlib.contextmanager
def drafted(target: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden file that becomes `target` by a rename, so a process that maps the old one is unharmed."""
    draft = target.with_name(f".lamina-{uuid.uuid4().hex}.partial")
    with _writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            check_target(target, overwrite=overwrite)  # one may have appeared meanwhile
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
