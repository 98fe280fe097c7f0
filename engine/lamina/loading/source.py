"""From what the user typed to a checkpoint."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lamina.errors import LaminaError
from lamina.home import expanded
from lamina.loading.checkpoint import Checkpoint
from lamina.loading.listing import choose_gguf, has_safetensors
from lamina.loading.overrides import apply_overrides
from lamina.loading.quantize import quantize_matrices, writable_type
from lamina.loading.saved.manifest import is_save
from lamina.loading.saved.weights import open_saved
from lamina.loading.settings import file_error
from lamina.loading.split import open_gguf
lazy from lamina.loading.hub import download
lazy from lamina.loading.transformers.folder import open_folder

_WORD = r"\w+(?:(?:[.-]|\.-|-\.)\w+)*"  # the hub forbids ".." and "--"
_REPO = re.compile(rf"(?P<owner>{_WORD})/{_WORD}(?P<tag>:.+)?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors")


def open_checkpoint(
    source: str | os.PathLike[str], *, quantize: str | None = None, overrides: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Open a GGUF file, a folder, `org/repo` or `org/repo:tag`. Matrices are read only when asked for."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise LaminaError(f"a model is a path or a hub repo, not {source!r:.60}")
    type = None if quantize is None else writable_type(quantize)
    try:
        if isinstance(source, str) and names_repo(source):
            checkpoint = _open_path(download(source))
            checkpoint.name = source
        else:
            checkpoint = _open_path(expanded(source))
        checkpoint.note_files()
    except OSError as error:
        raise file_error(source, f"cannot read it: {error.strerror or error}") from error
    if type is not None:
        quantize_matrices(checkpoint, type)
    if overrides:
        apply_overrides(checkpoint, overrides)
    return checkpoint


def names_repo(source: str, folder: Path = Path()) -> bool:
    """False for whatever looks like a path, so that a typing mistake does not reach the network."""
    match = _REPO.fullmatch(source)
    if match is None or (folder / source).exists():
        return False
    return bool(match["tag"]) or not (
        source.lower().endswith(_FILE_SUFFIXES) or (folder / match["owner"]).is_dir()
    )


def _open_path(path: Path) -> Checkpoint:
    if not path.exists() and path.suffix.lower() not in _FILE_SUFFIXES:
        raise file_error(
            path, "the file or folder is missing; a hub repo is written org/repo or org/repo:Q4_K_M"
        )
    if path.is_file() and path.suffix == ".safetensors":
        raise file_error(path, "safetensors need their config.json: give the folder instead")
    if not path.is_dir():
        return open_gguf(path)
    files = [file.name for file in path.iterdir()]
    if is_save(files):
        return open_saved(path)
    if has_safetensors(files):
        return open_folder(path)
    return open_gguf(path / choose_gguf(str(path), files)[0])
