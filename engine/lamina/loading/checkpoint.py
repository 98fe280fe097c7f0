"""What every source is opened as: GGUF's keys and GGUF's tensors."""

from dataclasses import dataclass, field
from pathlib import Path

from lamina.loading.settings import Settings
from lamina.loading.tensor import Tensor


@dataclass(eq=False)
class Checkpoint(Settings):
    """A model's `metadata` and `tensors`. `name` is the file or repo, for messages."""

    tensors: dict[str, Tensor] = field(repr=False)
    files: list[Path]
