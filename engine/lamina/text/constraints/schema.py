"""JSON Schema as a Lark expression. A schema is enforced in full or refused."""

import functools
import json
from typing import Any

from lamina.errors import LaminaError
from lamina.options.constraints import schema_text
from lamina.text.constraints.guidance import check_size, fault_in, is_deeper, one_line
from lamina.text.constraints.loopholes import loopholes, property_names
from lamina.text.constraints.rewrites import rewrite
from lamina.text.constraints.subschemas import Schema, Subschemas, emptied

MAX_NESTING = 100  # of JSON's brackets
MAX_DEPTH = 256  # of subschemas, through $ref
_WHITESPACE = r" |\n[ \t]{0,40}"


def json_rule(schema: Any, any_format: bool = False) -> str:
    """A checked `%json {...}`, from whatever `json_schema=` takes.

    With `any_format`, a `format` that cannot be enforced is a comment, as it is to most validators.
    """
    if not isinstance(text := schema_text(schema), str):
        raise LaminaError(f"json_schema must be a dict, JSON or a pydantic class, not {type(text).__name__}")
    return _rule_of_text(text, any_format)


@functools.lru_cache(maxsize=64)
def _rule_of_text(text: str, any_format: bool) -> str:
    root = _read(text)
    parts = Subschemas(root)
    if is_deeper(MAX_DEPTH, [root], parts.parts_of):
        raise LaminaError(f"json_schema: $ref leads deeper than the limit of {MAX_DEPTH} subschemas")
    # With \u, llguidance takes "\u0061" for another property than "a", and lets it have any value.
    may_escape = not any(property_names(schema) for _, schema in parts.places())
    for place, schema in parts.places():
        if any_format and "format" in schema and not _is_known_format(schema["format"]):
            del schema["format"]
        for keyword, cause in loopholes(schema, may_escape):
            raise _refusal(place, keyword, cause)
    rewrite(parts)

    settings = {"whitespace_pattern": _WHITESPACE}
    if not may_escape:
        settings["json_allowed_escapes"] = 'nrbtf\\"'
    rule = _rule(root | {"x-guidance": settings})
    if fault := fault_in(f"start: {rule}"):
        raise _locate(one_line(fault), parts)
    return rule


def _rule(schema: Schema) -> str:
    return f"%json {json.dumps(schema, ensure_ascii=False, separators=(',', ':'))}"


def _is_known_format(name: Any) -> bool:
    return not fault_in(f"start: {_rule({'type': 'string', 'format': name})}")


def _read(text: str) -> Schema:
    check_size("json_schema", text)
    too_deep = LaminaError(f"json_schema is nested deeper than the limit of {MAX_NESTING}")
    try:
        root = json.loads(text)
        check_size(
            "json_schema", json.dumps(root, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        )
    except json.JSONDecodeError as error:
        raise LaminaError(f"json_schema: line {error.lineno}, column {error.colno}: {error.msg}") from None
    except ValueError:
        raise LaminaError("json_schema holds a number that is not finite, or has too many digits") from None
    except RecursionError:
        raise too_deep from None
    if is_deeper(MAX_NESTING, [root], _containers_in):
        raise too_deep
    if not isinstance(root, dict | bool):
        raise LaminaError(f"json_schema must be an object, not {text:.60}".splitlines()[0])
    return root if isinstance(root, dict) else {"allOf": [root]}


def _containers_in(value: Any) -> list[Any]:
    values = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [inner for inner in values if isinstance(inner, dict | list)]


def _locate(cause: str, parts: Subschemas) -> LaminaError:
    """llguidance names no place. So the subschemas are tried, each alone and the innermost first."""
    for place, schema in parts.places():
        if "$ref" in schema and not parts.targets_of(schema):
            return _refusal(
                place, "$ref", f"{schema['$ref']!r:.80} is not in this schema; nothing is fetched"
            )
    if "oneOf constraints" in cause:
        cause = "its options may overlap, so it cannot be enforced; use anyOf"
        places = [place for place, schema in parts.places() if "oneOf" in schema]
        return _refusal(" or ".join(places), "oneOf", cause)
    if cause.startswith("circular references"):
        target = cause.rpartition("#")[2]
        return LaminaError(f"json_schema: $ref to #{target} recurses, so it cannot join with other keywords")
    fault_of = functools.cache(lambda rule: one_line(fault_in(f"start: {rule}")))
    for place, schema in reversed(parts.places()):
        alone = {keyword: emptied(keyword, value) for keyword, value in schema.items() if keyword != "$ref"}
        if (fault := fault_of(_rule(alone))) and (fault in cause or cause in fault):
            for keyword in alone:  # the one that the fault goes with
                rest = {other: value for other, value in alone.items() if other != keyword}
                if keyword != "type" and fault_of(_rule(rest)) != fault:
                    return _refusal(
                        place, keyword, "cannot be enforced" if "Unimplemented" in fault else fault
                    )
            return _refusal(place, "type", fault)
    return LaminaError(f"json_schema: {cause}")


def _refusal(place: str, keyword: str, cause: str) -> LaminaError:
    return LaminaError(f"json_schema: {keyword} at {repr(place)[1:-1]:.200}: {cause}")
