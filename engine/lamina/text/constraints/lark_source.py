"""What is checked and changed in Lark before llguidance reads it."""

import json
import re
from collections import defaultdict
from typing import Any

from lamina.errors import LaminaError
from lamina.text.constraints.guidance import is_deeper
from lamina.text.constraints.schema import json_rule

MAX_DEPTH = 1000  # of rules and parentheses, each inside the last
_PIECE = re.compile(
    r"""
      (?:\#|//)[^\n]* | "(?:[^"\\\n]|\\.)*+"? | /(?:[^/\\]|\\.)*+/? | <[^<>\s]*>  # these hold no names
    | (?P<json>%json\s*)
    | (?P<defined>^[ \t]*[?!]?[\w-]+)(?=(?:::_)?(?:\[[^\n]{0,200}?\])?[ \t]*:(?!:))
    | (?P<name>[\w-]+) | (?P<opens>[(\[{]) | (?P<closes>[)\]}])
    """,
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)


def checked_lark(kind: str, lark: str) -> str:
    """Refuses a grammar that is too deep, and holds each `%json` to the rules of `json_schema=`."""
    rules: dict[str, list[Any]] = defaultdict(list)  # a rule or a group is the list of those that it uses
    groups = [rules["start"]]
    parts, copied, at = [], 0, 0
    while piece := _PIECE.search(lark, at):
        at = piece.end()
        match piece.lastgroup:
            case "defined":
                groups = [rules[piece[0].lstrip(" \t?!")]]
            case "name":
                groups[-1].append(rules[piece[0]])
            case "opens":
                groups[-1].append(group := [])
                groups.append(group)
            case "closes" if len(groups) > 1:
                groups.pop()
            case "json":
                rule, at = _json_at(lark, piece)
                # The line breaks keep later errors on their lines.
                parts += [
                    lark[copied : piece.start()],
                    rule[:-1],
                    "\n" * lark.count("\n", piece.start(), at),
                    "}",
                ]
                copied = at
    if is_deeper(MAX_DEPTH, list(rules.values()), iter):
        raise LaminaError(f"{kind}: rules and groups nest deeper than the limit of {MAX_DEPTH:,}")
    return "".join([*parts, lark[copied:]])


def _json_at(lark: str, piece: re.Match[str]) -> tuple[str, int]:
    try:
        schema, end = json.JSONDecoder().raw_decode(lark, piece.end())
        rule = json_rule(schema)
    except json.JSONDecodeError as error:
        raise LaminaError(f"lark: line {error.lineno}, column {error.colno}: {error.msg}") from None
    except (LaminaError, RecursionError, ValueError) as error:
        raise LaminaError(f"lark: line {lark.count(chr(10), 0, piece.start()) + 1}: {error}") from None
    return rule, end
