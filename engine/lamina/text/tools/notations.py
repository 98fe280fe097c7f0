"""The three ways in which models write arguments. Each gives their grammar, and reads them into JSON."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from lamina.errors import LaminaError
from lamina.text.constraints import json_rule
from lamina.text.constraints.guidance import literal
from lamina.text.tools.rules import ANY, SLACK, SPACE, Rules, either
from lamina.text.tools.schemas import (
    TYPE_NAMES,
    Schema,
    branches,
    check_enforced,
    checked,
    members,
    not_enforced,
    string_lexeme,
    value_rule,
)
from lamina.text.tools.tape import Mismatch, Reading, Tape

_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}
_ANY_KEY = r"/[\p{L}\p{N}_.$@-]([\p{L}\p{N}_.$@ -]*[\p{L}\p{N}_.$@-])?/"


class Notation(Protocol):
    @property
    def example(self) -> str:
        """How `{"key": "value"}` is written. It holds every marker of the notation."""

    def rule(self, schema: Schema, rules: Rules) -> str: ...

    def read(self, tape: Tape, schema: Schema) -> Reading[str]: ...


def parse_json(text: str) -> Any:
    try:
        return json.loads(text.encode(), parse_int=lambda _: 0)  # the sign of a control token cannot encode
    except ValueError, RecursionError:
        raise Mismatch from None


class Json:
    example = '{"key": "value"}'

    def rule(self, schema: Schema, rules: Rules) -> str:
        return rules.rule(json_rule(schema, any_format=True))

    def read(self, tape: Tape, schema: Schema) -> Reading[str]:
        parts = [(yield from tape.expect("{"))]
        depth, in_string = 1, False
        while depth:
            parts += [(yield from tape.run(r'[^"\\{}]')), character := (yield from tape.character())]
            if character == "\\":
                parts.append((yield from tape.character()))
            elif character == '"':
                in_string = not in_string
            elif not in_string:
                depth += 1 if character == "{" else -1
        return "".join(parts)


@dataclass(frozen=True)
class Tags:
    """A tag for each argument. It holds a string as it is, and any other value as JSON."""

    before_key: str
    before_string: str
    before_other: str
    close: str
    margin: str = ""  # between the value and `close`

    @property
    def example(self) -> str:
        return f"{self.before_key}key{self.before_string}value{self.margin}{self.close}"

    def rule(self, schema: Schema, rules: Rules) -> str:
        schema = checked(schema)

        def argument(key: str, value: Schema | bool) -> str | None:
            values = self._values(branches(value, schema), schema, rules)
            return f"{rules.marker(self.before_key)} {key} {either(values)} {SLACK}" if values else None

        def arguments(branch: Schema) -> str:
            if unlisted := _unlisted(branch):
                return f"({argument(_ANY_KEY, unlisted) or literal('')})*"
            listed = [(argument(_key(k, self.before_string[0]), v), need) for k, v, need in members(branch)]
            return " ".join(f"({rule}){'' if need else '?'}" for rule, need in listed if rule) or literal("")

        objects = branches(schema, schema)
        if self._untyped and any(_value_schemas(other) != _value_schemas(objects[0]) for other in objects):
            raise not_enforced("anyOf over different arguments")
        return rules.rule(either(map(arguments, objects)))

    def read(self, tape: Tape, schema: Schema) -> Reading[str]:
        parts = []
        while (yield from tape.take(self.before_key)):
            key, opening = yield from tape.until(self.before_string, self.before_other)
            text, _ = yield from tape.until(self.close)
            text = text.removesuffix(self.margin)
            is_string = _is_string(text, key, schema) if self._untyped else opening == self.before_string
            parts.append(f"{_string(key)}: {_string(text) if is_string else _as_json(text)}")
            yield from tape.run(SPACE)
        return f"{{{', '.join(parts)}}}"

    @property
    def _untyped(self) -> bool:
        return self.before_string == self.before_other

    def _values(self, union: list[Schema], root: Schema, rules: Rules) -> list[str]:
        values = []
        for branch in union:
            if branch["type"] == "string":
                text = string_lexeme(branch)
                if self._untyped and "enum" not in branch and (initials := _reserved_initials(union)):
                    text = f"{text} & ~/{SPACE}*[{initials}](?s:.*)/"
                text = text if text == ANY else f"({text}) {literal(self.margin)}"
                values.append(f"{rules.marker(self.before_string)} {rules.until(self.close, text)}")
            else:
                value, close = rules.rule(value_rule(branch, root)), self.margin + self.close
                values.append(f"{rules.marker(self.before_other)} {value} {rules.marker(close)}")
        return values


def _reserved_initials(union: list[Schema]) -> str:
    """How a string must not begin, lest it be read as a value of another type and break that one's schema."""
    initials = {"array": r"\[", "object": r"\{", "integer": r"\-0-9", "number": r"\-0-9", "boolean": "TFtf"}
    return "".join(initials.get(branch["type"], "") for branch in union if len(branch) > 1)


def _value_schemas(branch: Schema) -> tuple[Schema, Schema | bool]:
    return branch.get("properties", {}), branch.get("additionalProperties", True)


def _is_string(text: str, key: str, schema: Schema) -> bool:
    """Where the tag does not say, the schema tells "1" from 1."""
    listed, other = _value_schemas(branches(schema, schema)[0])
    union = branches(listed.get(key, other), schema)
    if any(text in branch.get("enum", ()) for branch in union):
        return True
    try:
        kind = TYPE_NAMES[type(parse_json(_as_json(text)))]
    except Mismatch:
        return True
    kinds = {kind, "number"} if kind == "integer" else {kind}
    types = {branch["type"] for branch in union}
    return "string" in types and not (kinds - {"string"}) & types


class Gemma:
    """Like JSON, but keys are bare and sorted, and a string lies unescaped between two markers."""

    _QUOTE = '<|"|>'
    example = f"{{key:{_QUOTE}value{_QUOTE}}}"

    def rule(self, schema: Schema, rules: Rules) -> str:
        schema = checked(schema)

        def value(part: Schema | bool) -> str | None:
            if not (union := branches(part, schema)):
                return None
            return rules.recursive_rule(json.dumps(union), lambda: either(map(typed, union)))

        def typed(branch: Schema) -> str:
            match branch["type"]:
                case "string":
                    return f"{rules.marker(self._QUOTE)} {rules.until(self._QUOTE, string_lexeme(branch))}"
                case "array":
                    check_enforced(branch)
                    counts = branch.get("minItems", 0), branch.get("maxItems")
                    return f'"[" {_repeated(value(branch.get("items", True)), *counts)} "]"'
                case "object":
                    return f'"{{" {entries(branch)} "}}"'
            return rules.rule(value_rule(branch, schema))

        def entries(branch: Schema) -> str:
            if unlisted := _unlisted(branch):
                rule = value(unlisted)
                return _repeated(rule and f'{_ANY_KEY} ":" {rule}')
            ordered = sorted(members(branch), key=lambda member: member[0].lower())
            listed = [(_key(key, ":}"), value(part), need) for key, part, need in ordered]
            return _in_order([(f'{key} ":" {rule}', need) for key, rule, need in listed if rule], rules)

        return value(schema) or literal("{}")

    def read(self, tape: Tape, schema: Schema) -> Reading[str]:
        parts = [(yield from tape.expect("{"))]
        unclosed = ["{"]
        while unclosed:
            if unclosed[-1] == "{" and parts[-1] in ("{", ", ") and not (yield from tape.peek(["}"])):
                key, _ = yield from tape.until(":")
                parts.append(f"{_string(key)}: ")
            text, mark = yield from tape.until(self._QUOTE, *"{}[],")
            parts.append(_as_json(text))
            if mark == self._QUOTE:
                text, _ = yield from tape.until(self._QUOTE)
                mark = _string(text)
            elif mark in "{[":
                unclosed.append(mark)
            elif mark in "}]":
                unclosed.pop()
            parts.append(", " if mark == "," else mark)
        return "".join(parts)


def _unlisted(branch: Schema) -> Schema | bool:
    """For an object that lists no keys, the schema of its values. Others are held to the keys they list."""
    check_enforced(branch)
    values = branch.get("additionalProperties", True)
    return not members(branch) and (values == {} or values)


def _key(key: str, forbidden: str) -> str:
    if not key or re.search(f"[{re.escape(forbidden)}]", key):
        raise LaminaError(f"the property {key!r} cannot be written in this model's format")
    return literal(key)


def _repeated(item: str | None, least: int = 0, most: int | None = None) -> str:
    if item is None or most == 0:
        return ""
    more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
    return f"({item} {more}){'' if least else '?'}"


def _in_order(entries: Iterable[tuple[str, bool]], rules: Rules) -> str:
    """The entries with commas between them. Those that are not required may be left out."""
    some, may_be_empty = "", True  # `some` matches one or more of the entries so far
    for entry, required in entries:
        ways = [f'{some} ("," {entry}){"" if required else "?"}'] if some else []
        some = rules.rule(either(ways + [entry] * may_be_empty))
        may_be_empty &= not required
    return f"{some}{'?' * may_be_empty}" if some else ""


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_json(text: str) -> str:
    return _FROM_PYTHON.get(text.strip(), text.strip())
