"""A GGUF file's metadata from the start of a download, which is then dropped."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lamina.errors import LaminaError
from lamina.loading.gguf_file import read_gguf

FIRST_BYTES = 4 << 20
_TENSOR_COUNT = slice(8, 16)


def read_gguf_head(name: str, chunks: Iterator[bytes]) -> dict[str, Any]:
    """The metadata's length is written nowhere, so this reads twice as much until it has it all."""
    head, size = bytearray(), FIRST_BYTES
    with tempfile.TemporaryDirectory() as folder:
        while True:
            while len(head) < size and (chunk := next(chunks, None)) is not None:
                head += chunk
            head[_TENSOR_COUNT] = bytes(len(head[_TENSOR_COUNT]))  # or the reader would miss their data
            path = Path(folder, f"{size}.gguf")
            path.write_bytes(head)
            try:
                return read_gguf(path).metadata
            except LaminaError as error:
                cause = str(error).removeprefix(f"{path}: ")
                if len(head) < size or not cause.startswith("truncated"):
                    raise LaminaError(f"{name}: {cause}") from None
            size = 2 * len(head)
