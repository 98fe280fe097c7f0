"""What llguidance would take in a schema, but not enforce or not survive."""

import re
from collections.abc import Iterator
from typing import Any

from lamina.text.constraints.rewrites import BOUNDS, EXACT_INTEGERS, is_read_exactly
from lamina.text.constraints.subschemas import Schema

MAX_PROPERTIES = 2000  # in one object
_CONTROL = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")  # JSON has no escape for these but \u
_ESCAPED_CONTROL = re.compile(
    r"\\(?:[av]|(?:x|u00|U0{6})(?:0[0-7bBeEfF]|1\w|7[fF])|[xuU]\{0*(?:1?\w|7[fF])\})"
)
_ESCAPE_OR_SET = re.compile(r"\\.|(\[(?:\\.|[^\]\\])*+\]?)")


def property_names(schema: Schema) -> set[str]:
    groups = (schema.get(keyword) for keyword in ("properties", "required", "patternProperties"))
    names = (name for group in groups if isinstance(group, dict | list) for name in group)
    return {name for name in names if isinstance(name, str)}


def loopholes(schema: Schema, may_escape: bool) -> Iterator[tuple[str, str]]:
    """Keywords, each with its fault. Where `\\u` is not allowed, llguidance leaves out what needs it."""
    if len(property_names(schema)) > MAX_PROPERTIES:
        yield "properties", f"there are more than the limit of {MAX_PROPERTIES:,}"
    required = property_names({"required": schema.get("required")})
    if isinstance(least := schema.get("minProperties"), int | float) and least > len(required) + 1:
        yield "minProperties", "cannot be enforced, since a key could be repeated"
    for keyword, side in BOUNDS.items():
        if isinstance(bound := schema.get(keyword), int | float) and side * bound <= -EXACT_INTEGERS:
            yield keyword, "cannot be enforced, since it allows only numbers beyond 2^53"
    for keyword in ("const", "enum"):
        for value in _scalars(schema.get(keyword)):
            if isinstance(value, int | float) and not is_read_exactly(value):
                yield keyword, f"{value} cannot be enforced, since it has too many digits"
            if isinstance(value, str) and not may_escape and _CONTROL.search(value):
                yield keyword, "a control character cannot be enforced in a schema that names properties"
    if isinstance(pattern := schema.get("pattern"), str) and not may_escape and _spells_control(pattern):
        yield "pattern", "a control character cannot be enforced in a schema that names properties"


def _scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _scalars(inner)
    else:
        yield value


def _spells_control(pattern: str) -> bool:
    """Whether a regex holds a control character, other than in a range or a negated set."""

    def unless_wide(piece: re.Match[str]) -> str:
        is_wide = piece[1] and (piece[1].startswith("[^") or "-" in piece[1])
        return "" if is_wide or piece[0] == r"\\" else piece[0]

    plain = _ESCAPE_OR_SET.sub(unless_wide, pattern)
    return bool(_CONTROL.search(plain) or _ESCAPED_CONTROL.search(plain))
