"""From what the user typed to a checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lamina.loading.checkpoint import Checkpoint
from lamina.loading.listing import choose_gguf
from lamina.loading.overrides import apply_overrides
from lamina.loading.quantize import quantize_matrices, writable_type
from lamina.loading.split import open_gguf


def open_checkpoint(
    source: str | os.PathLike[str], *, quantize: str | None = None, overrides: Mapping[str, Any] | None = None
) -> Checkpoint:
    type = None if quantize is None else writable_type(quantize)
    path = Path(source).expanduser()
    if path.is_dir():
        path /= choose_gguf(str(path), [file.name for file in path.iterdir()])[0]
    checkpoint = open_gguf(path)
    if type is not None:
        quantize_matrices(checkpoint, type)
    if overrides:
        apply_overrides(checkpoint, overrides)
    return checkpoint
