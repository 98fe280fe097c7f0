"""Says in keywords that llguidance knows what a schema says in others."""

import math
from decimal import Decimal

from lamina.text.constraints.subschemas import Schema, Subschemas

_IGNORED = ("deprecated", "contentSchema", "x-guidance")  # the last could switch llguidance's checks off
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # which way each faces
EXACT_INTEGERS = 2**53  # llguidance holds numbers as floats
_IDLE_WITH = {
    "uniqueItems": False,
    "propertyNames": True,
    "unevaluatedItems": True,
    "unevaluatedProperties": True,
}
_IDLE_WITHOUT = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}
_EVALUATING = ("$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "contains")
_THE_REST = {"unevaluatedItems": "items", "unevaluatedProperties": "additionalProperties"}


def rewrite(parts: Subschemas) -> None:
    for _, schema in parts.places():
        _simplify(schema)
    for _, schema in parts.places():
        _untag(schema, parts)


def is_read_exactly(number: float) -> bool:
    """llguidance reads a number as its digits times a power of ten, and both must fit a float."""
    if isinstance(number, int):
        return abs(number) <= EXACT_INTEGERS
    decimal = Decimal(repr(number)).normalize()
    exponent = int(decimal.as_tuple().exponent)
    return abs(exponent) <= 22 and abs(decimal.scaleb(-exponent)) <= EXACT_INTEGERS


def _rounded_inward(bound: float, side: int) -> float:
    if abs(bound) >= EXACT_INTEGERS:
        return side * int(math.nextafter(min(abs(bound), 2**63), 0))
    return bound if is_read_exactly(bound) else bound - side * 4 * math.ulp(bound)


def _simplify(schema: Schema) -> None:
    for keyword, value in list(schema.items()):
        is_idle = keyword in _IDLE_WITH and value is _IDLE_WITH[keyword]
        if isinstance(value, dict) and "$id" in value:  # a $ref may lead there
            continue
        if is_idle or keyword in _IGNORED or _IDLE_WITHOUT.get(keyword, keyword) not in schema:
            del schema[keyword]
        elif keyword in _COUNTS and isinstance(value, float) and value.is_integer():
            schema[keyword] = int(value)
        elif keyword in BOUNDS and isinstance(value, int | float):
            schema[keyword] = _rounded_inward(value, BOUNDS[keyword])
        elif keyword in _THE_REST and schema.keys().isdisjoint(_EVALUATING):
            schema.setdefault(_THE_REST[keyword], schema.pop(keyword))
    if schema.get("propertyNames") == {"type": "string"}:  # as Zod writes for every record
        del schema["propertyNames"]


def _untag(schema: Schema, parts: Subschemas) -> None:
    """Makes `anyOf` of a union that its tags tell apart. llguidance cannot see them through $ref."""
    match schema:
        case {"oneOf": [*options], "discriminator": {"propertyName": str(tag)}} if "anyOf" not in schema:
            targets = [parts.alias_of(option) for option in options]
        case _:
            return
    tags, tagged = [], []
    for target in targets:
        match target:
            case {"type": "object", "properties": dict(properties)} if isinstance(properties.get(tag), dict):
                values, required = properties[tag].get("enum"), target.get("required", [])
                tags += values if isinstance(values, list) else [properties[tag].get("const")]
                if not isinstance(required, list):
                    return
                tagged.append(target | {"required": required if tag in required else [*required, tag]})
            case _:
                return
    if all(isinstance(value, str) for value in tags) and len(set(tags)) == len(tags):
        del schema["oneOf"], schema["discriminator"]
        schema["anyOf"] = [*map(parts.define, tagged)]
