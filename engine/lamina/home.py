"""Paths that start with ~."""

import os
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on ~typo)
