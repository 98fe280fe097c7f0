"""A record and a tree of arrays that belong to one model."""

import os
from pathlib import Path
from typing import Any

import google_crc32c
import jax
import numpy as np
from jax.experimental import multihost_utils

from lamina.loading.saved.manifest import Manifest, damaged, locked
from lamina.loading.settings import file_error
from lamina.saving import checkpointer
from lamina.saving.folder import as_folder, save

CHECKPOINT = "state"
_SEQUENCES = {"list": list, "tuple": tuple}


def write(
    path: str | os.PathLike[str], kind: str, fingerprint: str, record: dict[str, Any], arrays: Any
) -> None:
    """Save `record` as JSON, and `arrays`, a tree of dicts, lists and tuples. Every process must call."""
    leaves: dict[str, np.ndarray] = {}
    tree = _describe(arrays, leaves)

    def fill(folder: Path) -> dict[str, Any]:
        if leaves:
            checkpointer.store(folder / CHECKPOINT, leaves)
        files = {str(f.relative_to(folder)): _checksum(f) for f in sorted(folder.rglob("*")) if f.is_file()}
        return {"record": record, "tree": tree, "files": files}

    save(path, kind, fingerprint, fill)


def read(path: str | os.PathLike[str], kind: str, fingerprint: str) -> tuple[dict[str, Any], Any]:
    """The record, and the tree with NumPy arrays."""
    folder = as_folder(path)
    try:
        with locked(folder):
            manifest = Manifest.read(folder, kind)
            if manifest.fingerprint != fingerprint:
                raise file_error(
                    folder,
                    f"saved from another model: its fingerprint is {manifest.fingerprint}, "
                    f"and this model's is {fingerprint}",
                )
            arrays, files = folder / manifest.arrays, manifest.contents["files"]
            for name, expected in files.items():  # before orbax parses any of them
                if not (arrays / name).is_file():
                    raise damaged(folder, f"{manifest.arrays}/{name} is missing")
                if _checksum(arrays / name) != expected:
                    raise damaged(folder, f"{manifest.arrays}/{name} is truncated or fails its checksum")
            leaves = checkpointer.restore(arrays / CHECKPOINT) if files else {}
    except OSError as error:
        raise file_error(folder, f"cannot read it: {error.strerror or error}") from error
    return manifest.contents["record"], _rebuild(manifest.contents["tree"], leaves)


def _describe(tree: Any, leaves: dict[str, np.ndarray]) -> Any:
    """The tree as JSON. Its arrays go into `leaves`, apart from the empty ones, which orbax refuses."""
    if tree is None:
        return None
    if isinstance(tree, dict):
        return {"dict": [[key, _describe(value, leaves)] for key, value in tree.items()]}
    for name, kind in _SEQUENCES.items():
        if isinstance(tree, kind):
            return {name: [_describe(item, leaves) for item in tree]}
    if isinstance(tree, jax.Array) and not tree.is_fully_addressable:
        tree = multihost_utils.process_allgather(tree, tiled=True)
    array, name = np.asarray(tree), str(len(leaves))
    if not array.size:
        return {"empty": array.dtype.name, "shape": array.shape}
    leaves[name] = array
    return {"array": name}


def _rebuild(description: Any, leaves: dict[str, np.ndarray]) -> Any:
    match description:
        case None:
            return None
        case {"array": name}:
            return leaves[name]
        case {"empty": dtype, "shape": shape}:
            return np.empty(shape, dtype)
        case {"dict": items}:
            return {key: _rebuild(value, leaves) for key, value in items}
    ((name, items),) = description.items()
    return _SEQUENCES[name](_rebuild(item, leaves) for item in items)


def _checksum(path: Path) -> list[int]:
    """A file's size and its CRC-32C."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = google_crc32c.extend(crc, block)
        return [file.tell(), crc]
