"""Carrying a user's text through a template, so that it cannot be taken for control tokens."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from lamina.errors import LaminaError
from lamina.text.spellings import Spellings

# Digits come unchanged through tojson, repr, trim and changes of case. Random, so no text holds them.
_MARK = str(10**30 + secrets.randbelow(10**30))
_QUOTED = re.compile(_MARK + r"([0-9]{7})")


def quote(value: Any, control: Spellings) -> Any:
    """A copy in plain JSON types, with the first character of each control token's spelling hidden.

    All other text is left alone, because templates search it for marks such as `</think>`.
    """
    if isinstance(value, str):
        characters = list(value)
        for start in control.starts(value):
            characters[start] = f"{_MARK}{ord(value[start]):07}"
        return "".join(characters)
    if isinstance(value, Mapping):
        return {quote(key, control): quote(item, control) for key, item in value.items()}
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
