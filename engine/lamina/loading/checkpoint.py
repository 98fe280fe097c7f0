"""What every source is opened as: GGUF's keys and GGUF's tensors."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from lamina.loading.settings import Settings
from lamina.loading.tensor import Tensor


@dataclass(eq=False)
class Checkpoint(Settings):
    """A model's `metadata` and `tensors`. `name` is the file or repo, for messages."""

    tensors: dict[str, Tensor] = field(repr=False)
    files: list[Path]
    number_types: dict[str, str] = field(default_factory=dict, repr=False)  # of the keys, in a GGUF file
    _noted: dict[Path, os.stat_result] = field(default_factory=dict, init=False, repr=False)

    def note_files(self) -> None:
        self._noted = {path.absolute(): path.stat() for path in self.files}

    def check_unchanged(self) -> None:
        """A mapped file can still be read once it is deleted, but not once it is rewritten."""
        for path, then in self._noted.items():
            with contextlib.suppress(OSError):
                now = path.stat()
                changed = (now.st_size, now.st_mtime) != (then.st_size, then.st_mtime)
                if changed and os.path.samestat(now, then):
                    raise self.error(f"{path.name} has changed since the model was loaded")
