"""Files as bytes, as text and as lines."""

import codecs
import io
from typing import NamedTuple

from lamina.errors import LaminaError
from lamina.evals.data.source import local_file
from lamina.loading.settings import file_error

MAX_BYTES = 1 << 30


class Place(NamedTuple):
    path: str
    number: int  # from 1
    unit: str = "line"

    def error(self, cause: object) -> LaminaError:
        return file_error(f"{self.path}, {self.unit} {self.number}", str(cause))


def read_bytes(path: str, most: int | None = None) -> bytes:
    """The whole file, or its first `most` bytes."""
    try:
        file = local_file(path)
        if file.exists() and not file.is_file():
            raise file_error(path, "not a file")
        if most is None and file.stat().st_size > MAX_BYTES:
            raise file_error(path, f"a data file may have at most {MAX_BYTES:,} bytes")
        with file.open("rb") as opened:
            return opened.read(most)
    except LaminaError:
        raise
    except (OSError, ValueError) as error:
        raise file_error(path, f"cannot read it: {getattr(error, 'strerror', error)}") from None


def read_text(path: str) -> str:
    """As it stands, with its line endings and any UTF-8 byte-order mark."""
    content = read_bytes(path)
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Place(path, line).error(f"not text in {encoding.upper()}; save the file as UTF-8") from None
    if not text.strip("\ufeff \t\r\n"):
        raise file_error(path, "the file is empty")
    return text


def read_lines(path: str) -> list[str]:
    """Each ends in a plain newline, however the file was saved. U+2028 and its like stay within a line."""
    text = read_text(path).removeprefix("\ufeff").replace("\r\r\n", "\n")
    return [line.removesuffix("\n") + "\n" for line in io.StringIO(text, newline=None)]
