"""Carrying a user's text through a template, so that it cannot be taken for control tokens."""

import re
import secrets
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from lamina.errors import LaminaError
from lamina.text.messages import CallArguments
from lamina.text.spellings import Spellings

# Digits come unchanged through tojson, repr, trim and changes of case. Random, so no text holds them.
_MARK, _TAG = (str(10**30 + secrets.randbelow(10**30)) for _ in range(2))
_QUOTED = re.compile(_MARK + r"([0-9]{7})")


def quote(value: Any, control: Spellings) -> Any:
    """A copy in plain JSON types, with the first character of each control token's spelling hidden.

    All other text is left alone, because templates search it for marks such as `</think>`.
    """
    if isinstance(value, str):
        first, *rest = (value[start:end] for start, end in pairwise([0, *control.starts(value), len(value)]))
        return first + "".join(f"{_MARK}{ord(part[0]):07}{part[1:]}" for part in rest)
    if isinstance(value, Mapping):
        items = {quote(key, control): quote(item, control) for key, item in value.items()}
        return CallArguments(items) if isinstance(value, CallArguments) else items
    if isinstance(value, list | tuple):
        return [quote(item, control) for item in value]
    if value is None:
        return None
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    # The sandbox cannot know which methods of another object are safe to call.
    raise LaminaError(f"a chat template takes only JSON values, not one of type {type(value).__name__}")


def unquote(text: str) -> str:
    return _QUOTED.sub(lambda match: chr(int(match[1])), text)


def tag(index: int) -> str:
    """A word to add to a message, to see whether and where the template prints it."""
    return f"{_TAG}{index:09}"
