"""A file in a read-only memory map, once it is known not to be a failed download."""

import mmap
from pathlib import Path

import numpy as np

from lamina.errors import LaminaError
from lamina.loading.settings import file_error

# One page fault may map this much around it, so a read brings back its released neighbours. They are
# released again with it, at no cost but a soft fault if they are still in use.
_FAULT_BYTES = 2 << 20


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if path.exists() and not path.is_file():  # opening a pipe would block
                raise self.error("not a regular file")
            if path.stat().st_size == 0:
                raise self.error("the file is empty")
            with path.open("rb") as file:
                self.contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except FileNotFoundError:
            raise self.error("the file is missing") from None
        except OSError as error:
            raise self.error(f"cannot read the file: {error.strerror}") from None
        self.size = len(self.contents)

        start = self.contents[:256].lstrip().lower()
        if start.startswith(b"version https://git-lfs"):
            raise self.error("this is a Git LFS pointer, not the file itself; run `git lfs pull` to get it")
        if start.startswith((b"<!doctype html", b"<html")):
            raise self.error("this is an HTML page, not the file itself; use the page's download link")

    def error(self, cause: str) -> LaminaError:
        return file_error(self.path, cause)

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise self.error(f"truncated: {what} needs {end:,} bytes, and the file has {self.size:,}")

    def view(self, offset: int, size: int) -> np.ndarray:
        return np.frombuffer(self.contents, np.uint8, size, offset)

    def release(self, offset: int, size: int) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            start, end = offset - offset % _FAULT_BYTES, offset + size + -(offset + size) % _FAULT_BYTES
            self.contents.madvise(mmap.MADV_DONTNEED, start, end - start)
