"""JSON Schema as a Lark expression. A schema is enforced in full or refused."""

import functools
import json
import re
from typing import Any

from lamina.errors import LaminaError
from lamina.options.constraints import schema_text
from lamina.text.constraints.guidance import check_size, fault_in, is_deeper, one_line
from lamina.text.constraints.rewrites import rewrite
from lamina.text.constraints.subschemas import Schema, Subschemas, emptied

MAX_NESTING = 100  # of JSON's brackets
MAX_DEPTH = 256  # of subschemas, through $ref
MAX_PROPERTIES = 2000  # in one object
_WHITESPACE = r" |\n[ \t]{0,40}"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


def json_rule(schema: Any) -> str:
    """A checked `%json {...}`, from whatever `json_schema=` takes."""
    if not isinstance(text := schema_text(schema), str):
        raise LaminaError(f"json_schema must be a dict, JSON or a pydantic class, not {type(text).__name__}")
    return _rule_of_text(text)


@functools.lru_cache(maxsize=64)
def _rule_of_text(text: str) -> str:
    root = _read(text)
    parts = Subschemas(root)
    if is_deeper(MAX_DEPTH, [root], parts.parts_of):
        raise LaminaError(f"json_schema: $ref leads deeper than the limit of {MAX_DEPTH} subschemas")
    for place, schema in parts.places():
        _check(place, schema)
    rewrite(parts)

    settings = {"whitespace_pattern": _WHITESPACE}
    if any(_CONTROL_CHARACTER.search(name) for _, schema in parts.places() for name in _names(schema)):
        settings["json_allowed_escapes"] = 'nrbtf\\"'  # or a second spelling of a name escapes its schema
    rule = _rule(root | {"x-guidance": settings})
    if fault := fault_in(f"start: {rule}"):
        raise _locate(one_line(fault), parts)
    return rule


def _rule(schema: Schema) -> str:
    return f"%json {json.dumps(schema, ensure_ascii=False, separators=(',', ':'))}"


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


def _names(schema: Schema) -> list[str]:
    groups = (schema.get(keyword) for keyword in ("properties", "required", "patternProperties"))
    return [
        name for names in groups if isinstance(names, dict | list) for name in names if isinstance(name, str)
    ]


def _check(place: str, schema: Schema) -> None:
    """Refuses what llguidance would take, but not enforce or not survive."""
    if len(set(_names(schema))) > MAX_PROPERTIES:
        raise _refusal(place, "properties", f"there are more than the limit of {MAX_PROPERTIES:,}")
    required = schema.get("required")
    known = len({*map(str, required)}) if isinstance(required, list) else 0
    if isinstance(least := schema.get("minProperties"), int | float) and least > known + 1:
        raise _refusal(place, "minProperties", "cannot be enforced, since a key could be repeated")
    for keyword in ("const", "enum"):
        values = [schema.get(keyword)]
        for value in values:
            values += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
            if isinstance(value, int) and (abs(value) >= 2**63 or float(value) != value):
                raise _refusal(place, keyword, f"{value} cannot be enforced, since a float cannot hold it")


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
    return LaminaError(f"json_schema: {keyword} at {ascii(place)[1:-1]:.200}: {cause}")
