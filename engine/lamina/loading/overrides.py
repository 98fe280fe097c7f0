"""The user's changes to a checkpoint's metadata."""

import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import gguf
import numpy as np

from lamina.loading.checkpoint import Checkpoint
from lamina.loading.settings import Settings


def apply_overrides(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
    architecture_key = gguf.Keys.General.ARCHITECTURE
    architecture = overrides.get(architecture_key, checkpoint.metadata.get(architecture_key))
    known = {key.replace("{arch}", str(architecture)) for key in _keys(gguf.Keys)} | set(checkpoint.metadata)
    for key, value in overrides.items():
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise checkpoint.error(f"cannot override the unknown key {key}{hint}")
        checkpoint.metadata[key] = _converted(checkpoint, key, value)


def _keys(group: type) -> Iterator[str]:
    for name, member in vars(group).items():
        if isinstance(member, type):
            yield from _keys(member)
        elif name.isupper():
            yield member


def _converted(checkpoint: Checkpoint, key: str, value: Any) -> Any:
    kind = type(checkpoint.metadata[key]) if key in checkpoint.metadata else None
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    elif isinstance(value, str) and kind is not str:
        value = _parsed(value)
    if kind is bool and type(value) is int and value in (0, 1):
        return bool(value)
    if not isinstance(value, int | float | str | list):
        raise checkpoint.error(f"cannot override {key} with {value!r:.60}")
    return Settings(checkpoint.name, {key: value}).setting(key, kind or type(value))


def _parsed(text: str) -> Any:
    """A number, a bool or a JSON list, if the text spells one."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for parse in (json.loads,) if text.startswith("[") else (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return text
