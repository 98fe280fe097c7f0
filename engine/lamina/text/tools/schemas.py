"""Taking a JSON Schema apart, for notations that are not JSON and that llguidance cannot hold to one."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

from lamina.errors import LaminaError
from lamina.text.constraints import json_rule
from lamina.text.constraints.guidance import literal
from lamina.text.tools.rules import ANY, either

Schema = dict[str, Any]

MAX_BRANCHES = 1024
TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id"}
_SETTINGS = {"$defs", "definitions", "x-guidance"}
_CONDITIONS = {"not", "if", "dependencies", "dependentRequired", "dependentSchemas"}
_NOT_ENFORCED = {
    "object": {
        "enum",
        "patternProperties",
        "propertyNames",
        "minProperties",
        "maxProperties",
        "unevaluatedProperties",
    },
    "array": {"enum", "prefixItems", "additionalItems", "unevaluatedItems", "uniqueItems", "contains"},
}
_ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}


def checked(schema: Schema) -> Schema:
    """The schema as `json_rule` has checked and simplified it."""
    return json.loads(json_rule(schema, any_format=True).removeprefix("%json"))


def branches(schema: Schema | bool, root: Schema) -> list[Schema]:
    """The schema as a union of schemas that each have one type. `root` is what references point into."""
    found = list(islice(_branches(schema, root), MAX_BRANCHES + 1))
    if len(found) > MAX_BRANCHES:
        raise LaminaError(f"a value has more than {MAX_BRANCHES} alternatives")
    return [branch for branch in found if branch.get("enum") != []]


def check_enforced(branch: Schema) -> None:
    """Refuses an object or array that its properties or items do not describe in full."""
    for keyword in _NOT_ENFORCED[branch["type"]].intersection(branch):
        raise not_enforced(f"{keyword} on an {branch['type']}")
    if isinstance(branch.get("items"), list):
        raise not_enforced("a list of items")


def not_enforced(what: str) -> LaminaError:
    return LaminaError(f"{what} cannot be enforced in this model's format")


def members(branch: Schema) -> list[tuple[str, Schema | bool, bool]]:
    """Each key that an object lists, with its schema and whether it is required."""
    required, other = branch.get("required", []), branch.get("additionalProperties", True)
    schemas = dict(branch.get("properties", {}))
    schemas |= {key: other for key in required if key not in schemas}
    return [(key, schema, key in required) for key, schema in schemas.items()]


def string_lexeme(branch: Schema) -> str:
    """The strings that a schema allows, without quotes or escapes."""
    terms = []
    if "enum" in branch:
        terms.append(either(map(literal, branch["enum"])))
    if "minLength" in branch or "maxLength" in branch:
        terms.append(f"/(?s:.){{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}}/")
    if "pattern" in branch:
        terms.append(_pattern_lexeme(branch["pattern"]))
    return " & ".join(terms) or ANY


def value_rule(branch: Schema, root: Schema) -> str:
    """A value that is written as in JSON. Templates teach Python's True, False and None as well."""
    if values := {"boolean": [True, False], "null": [None]}.get(branch["type"]):
        allowed = branch.get("enum", values)
        return either(literal(spell(value)) for value in allowed for spell in (json.dumps, repr))
    if '"$ref"' in (text := json.dumps(branch)):
        text = json.dumps({**branch, "$defs": {"root": root}})
    return json_rule(json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root')))


def _branches(schema: Schema | bool, root: Schema) -> Iterator[Schema]:
    if schema is False:
        yield {"enum": []}  # counts toward the limit
        return
    own = {} if schema is True else {k: v for k, v in schema.items() if k not in _ANNOTATIONS | _SETTINGS}
    if conditions := _CONDITIONS.intersection(own):
        raise not_enforced(min(conditions))
    if "$ref" in own:
        target = _resolve(own.pop("$ref"), root)
        yield from _branches(_merged(own, target), root)
    elif "allOf" in own:
        for part in own.pop("allOf"):
            own = _merged(own, part)
        yield from _branches(own, root)
    elif keyword := next((keyword for keyword in ("anyOf", "oneOf") if keyword in own), None):
        for part in own.pop(keyword):  # `json_rule` has refused a oneOf whose parts can overlap
            yield from _branches(_merged(own, part), root)
    else:
        yield from _by_type(own)


def _by_type(schema: Schema) -> Iterator[Schema]:
    if "const" in schema:
        schema = _merged({"enum": [schema.pop("const")]}, schema)
    names = schema.get("type", list(TYPE_NAMES.values()))
    for name in [names] if isinstance(names, str) else names:
        branch = schema | {"type": name}
        if "enum" in schema:
            kinds = {name, "integer"} if name == "number" else {name}
            branch["enum"] = [value for value in schema["enum"] if TYPE_NAMES[type(value)] in kinds]
        yield branch


def _merged(first: Schema, second: Schema | bool) -> Schema:
    if isinstance(second, bool):
        return first if second else first | {"enum": []}
    for keyword in (first.keys() & second.keys()) - _ANNOTATIONS:
        if first[keyword] != second[keyword]:
            raise not_enforced(f"{keyword} in both of two combined schemas")
    for one, other in ((first, second), (second, first)):
        if "additionalProperties" in one and "properties" not in one and "properties" in other:
            raise not_enforced("additionalProperties apart from properties")
    return first | second


def _resolve(reference: str, root: Schema) -> Any:
    target: Any = root
    start, *steps = unquote(reference).split("/")
    try:
        for step in steps:
            step = step.replace("~1", "/").replace("~0", "~")
            target = target[int(step) if isinstance(target, list) else step]
    except LookupError, ValueError, TypeError:
        start = ""
    if start != "#":
        raise LaminaError(f"$ref {reference!r} must be a path into the same schema, such as #/$defs/name")
    return target


def _pattern_lexeme(pattern: str) -> str:
    pieces = re.findall(r"(?s)\\.|.", pattern)
    before, after = pieces[:1] != ["^"], pieces[-1:] != ["$"]  # a pattern may match anywhere
    body = "".join(_ASCII_CLASSES.get(piece, piece) for piece in pieces[not before : None if after else -1])
    return f"({ANY * before} /(?:{body})/ {ANY * after})"
