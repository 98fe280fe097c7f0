"""Puts a save in place. Its arrays get a new name each time, so one rename, the manifest's, switches all."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from lamina.errors import LaminaError
from lamina.home import expanded
from lamina.loading.saved.manifest import ARRAYS, MANIFEST, Manifest, locked, read_header
from lamina.loading.settings import file_error

Fill = Callable[[Path], dict[str, Any]]  # writes arrays into a folder, and returns the manifest's contents


def as_folder(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "" or "\0" in str(path):
        raise LaminaError(f"a save needs the path of a folder, not {path!r:.60}")
    if "://" in str(path):
        raise file_error(path, "a save needs a local or mounted folder, not a URL")
    return expanded(path).absolute()


def save(path: str | os.PathLike[str], kind: str, fingerprint: str, fill: Fill) -> None:
    """The first process writes. The others wait for it, and fail if it does."""
    folder, written = as_folder(path), False
    try:
        if jax.process_index() == 0:
            _replace(folder, kind, fingerprint, fill)
            written = True
    except OSError as error:
        raise file_error(folder, f"cannot save: {error.strerror or error}") from error
    finally:
        if jax.process_count() > 1:
            written = bool(multihost_utils.broadcast_one_to_all(np.int32(written)))
    if not written:
        raise file_error(folder, "cannot save: process 0 failed to write it")


def _replace(folder: Path, kind: str, fingerprint: str, fill: Fill) -> None:
    if folder.exists() and not folder.is_dir():
        raise file_error(folder, "cannot save: this is a file, and a save is a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, fcntl.LOCK_EX):
        _check_replaceable(folder, kind)
        arrays = folder / f"lamina-{uuid.uuid4().hex}"
        try:
            arrays.mkdir()
            (arrays / MANIFEST).write_bytes(Manifest(kind, fingerprint, arrays.name, fill(arrays)).encode())
            for entry in (*arrays.rglob("*"), arrays, folder):
                _flush(entry)
        except BaseException:
            shutil.rmtree(arrays, ignore_errors=True)
            raise
        (arrays / MANIFEST).replace(folder / MANIFEST)
        _flush(folder)
        for entry in folder.iterdir():  # the earlier save's, and any that a killed writer left
            if entry != arrays and ARRAYS.fullmatch(entry.name):
                shutil.rmtree(entry, ignore_errors=True)


def _check_replaceable(folder: Path, kind: str) -> None:
    if (folder / MANIFEST).exists():
        if (found := read_header(folder)["kind"]) != kind:
            raise file_error(folder, f"will not replace a save of the kind {found!r} with one of {kind!r}")
    elif not all(ARRAYS.fullmatch(entry.name) for entry in folder.iterdir()):
        raise file_error(folder, "will not save into a folder that is neither empty nor a Lamina save")


def _flush(path: Path) -> None:
    """Or after a power cut the rename could be on the disk, and what it points to not."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)
