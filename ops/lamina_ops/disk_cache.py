"""Compiled code kept between runs. Every entry is disposable: a damaged or missing one is built again."""

import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("LAMINA_CACHE_DIR") or f"{home}/lamina").expanduser()


def cached(kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, from `build` if there are none."""
    try:
        path = folder() / kind / hashlib.sha256(key.encode()).hexdigest()
    except RuntimeError:  # the user has no home
        return build()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:CHECKSUM_BYTES] == hashlib.sha256(stored[CHECKSUM_BYTES:]).digest():
            return stored[CHECKSUM_BYTES:]
    content = build()
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):  # a read-only or full disk only costs time
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return content


@functools.cache
def source_digest(package: Path) -> str:
    """A hash of a package's source, so that an edit or an upgrade outdates what was built from it."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()
