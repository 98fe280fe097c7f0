"""Saved weights as a checkpoint. The files are mapped, and each chunk is checked as it is read."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from gguf import GGMLQuantizationType

from lamina.loading.checkpoint import Checkpoint
from lamina.loading.mapped_file import MappedFile
from lamina.loading.saved.manifest import Manifest, damaged, locked
from lamina.loading.tensor import Tensor

WEIGHTS = "weights"


@dataclass(frozen=True, eq=False)
class Grid:
    """A matrix of bytes in chunks: runs of `height` rows, each cut into bands of `width` bytes."""

    folder: Path
    name: str
    parts: list[MappedFile]
    height: int
    width: int
    chunks: list[list[list[int]]]  # by run and band: the part, the offset in it, the size and the CRC-32C
    rows: int

    def read(self, rows: range, span: slice = slice(0, None)) -> np.ndarray:
        """uint8[rows, bytes of the span], from only the chunks that hold some of them."""
        bands = slice(span.start // self.width, span.stop and -(-span.stop // self.width))
        runs = []
        for run in self._runs(rows):
            wanted = slice(max(rows.start - run * self.height, 0), rows.stop - run * self.height)
            runs.append(_joined([self._checked(run, *chunk)[wanted] for chunk in self.chunks[run][bands]], 1))
        skipped = bands.start * self.width
        return _joined(runs, 0)[:, span.start - skipped : span.stop and span.stop - skipped]

    def release(self, rows: range) -> None:
        extents: dict[int, tuple[int, int]] = {}  # by part, since each release is a call to the system
        for run in self._runs(rows):
            for part, offset, size, _ in self.chunks[run]:
                start, end = extents.get(part, (offset, offset))
                extents[part] = min(start, offset), max(end, offset + size)
        for part, (start, end) in extents.items():
            self.parts[part].release(start, end - start)

    def _runs(self, rows: range) -> range:
        return range(rows.start // self.height, -(-rows.stop // self.height))

    def _checked(self, run: int, part: int, offset: int, size: int, crc: int) -> np.ndarray:
        chunk = self.parts[part].view(offset, size)
        if google_crc32c.value(chunk) != crc:
            raise damaged(self.folder, f"the tensor {self.name} fails its checksum")
        return chunk.reshape(min(self.height, self.rows - run * self.height), -1)


@dataclass(frozen=True, eq=False)
class SavedTensor(Tensor):
    digest: str = field(repr=False)  # that of the tensor that was saved, for the model's fingerprint
    blocks: Grid = field(repr=False)
    repacked: dict[str, Grid] = field(repr=False)  # by layout, for the types that are slow to repack

    def read_rows(self, rows: range) -> np.ndarray:
        return self.blocks.read(rows)

    def release_rows(self, rows: range) -> None:
        for grid in (self.blocks, *self.repacked.values()):
            grid.release(rows)


def open_saved(folder: Path) -> Checkpoint:
    with locked(folder):
        manifest = Manifest.read(folder, WEIGHTS)
        contents = manifest.contents
        parts = [_map(folder, f"{manifest.arrays}/{name}", size) for name, size in contents["parts"].items()]

    def tensor(name: str, entry: dict[str, Any]) -> Tensor:
        blocks = Grid(folder, name, parts, **entry["blocks"])
        repacked = {layout: Grid(folder, name, parts, **grid) for layout, grid in entry["repacked"].items()}
        type, shape = GGMLQuantizationType[entry["type"]], tuple(entry["shape"])
        return SavedTensor(name, type, shape, entry["digest"], blocks, repacked)

    tensors = {name: tensor(name, entry) for name, entry in contents["tensors"].items()}
    return Checkpoint(str(folder), contents["metadata"], tensors, [part.path for part in parts])


def _map(folder: Path, name: str, size: int) -> MappedFile:
    if not (folder / name).is_file():
        raise damaged(folder, f"{name} is missing")
    if (found := (folder / name).stat().st_size) < size:
        raise damaged(folder, f"{name} is truncated: it has {found:,} of {size:,} bytes")
    return MappedFile(folder / name)


def _joined(arrays: list[np.ndarray], axis: int) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)
