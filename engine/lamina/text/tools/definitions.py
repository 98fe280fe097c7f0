"""The tools that a user offers, checked and in one shape."""

import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from inspect import getdoc
from typing import Any, Self

import pydantic

from lamina.errors import LaminaError
from lamina.options.tools import ToolOptions

MAX_TOOLS = 1024
NAME_CHARACTER = "[A-Za-z0-9_.:-]"
_WIDENS_AN_OBJECT = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "additionalProperties"}


@dataclass(frozen=True)
class Toolbox:
    offered: list[dict[str, Any]]  # in OpenAI's shape, for the template
    schemas: dict[str, dict[str, Any]]  # of the arguments, for each tool that `tool_choice` allows
    required: bool
    parallel: bool

    @classmethod
    def of(cls, options: ToolOptions) -> Self:
        functions = _functions(options.tools)
        offered = [{"type": "function", "function": function} for function in functions.values()]
        schemas = {name: _closed(function["parameters"]) for name, function in functions.items()}
        choice = options.tool_choice
        match choice:
            case {"allowed_tools": {"mode": "auto" | "required" as choice, "tools": allowed}}:
                names = _functions(allowed).keys()
                if unknown := names - schemas.keys():
                    raise LaminaError(f"tool_choice allows {min(unknown)}, which is not among the tools")
                schemas = {name: schemas[name] for name in names}
        match choice:
            case "auto" | None:
                return cls(offered, schemas, required=False, parallel=options.parallel_tool_calls)
            case "none":
                return cls(offered, {}, required=False, parallel=False)
            case "required":
                if not schemas:
                    raise LaminaError("tool_choice='required' needs tools")
                return cls(offered, schemas, required=True, parallel=options.parallel_tool_calls)
            case str(name) | {"function": {"name": str(name)}} if name in schemas:
                return cls(offered, {name: schemas[name]}, required=True, parallel=False)
        choices = ", ".join(["auto", "none", "required", *schemas])
        raise LaminaError(f"tool_choice={reprlib.repr(options.tool_choice)} is not one of {choices:.200}")


def _functions(tools: Any) -> dict[str, dict[str, Any]]:
    if tools is None:
        return {}
    if isinstance(tools, str):
        try:
            tools = json.loads(tools)
        except (ValueError, RecursionError) as error:
            raise LaminaError(f"tools is not valid JSON: {error}") from None
    if not isinstance(tools, list | tuple):
        raise LaminaError(f"tools must be a list, not of type {type(tools).__name__}")
    if len(tools) > MAX_TOOLS:
        raise LaminaError(f"there are {len(tools)} tools, and the limit is {MAX_TOOLS}")
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        function = _function(tool, f"tools[{index}]")
        if functions.setdefault(function["name"], function) is not function:
            raise LaminaError(f"tools[{index}] repeats the name {function['name']}")
    return functions


def _function(tool: Any, place: str) -> dict[str, Any]:
    if callable(tool):
        tool = _described(tool, place)
    if not isinstance(tool, Mapping):
        raise LaminaError(f"{place} must be a dict, a function or a class, not of type {type(tool).__name__}")
    given = tool.get("function", tool)
    if tool.get("type", "function") != "function" or not isinstance(given, Mapping):
        raise LaminaError(f'{place} must have the form {{"type": "function", "function": {{"name": ...}}}}')
    function = {key: value for key, value in given.items() if key != "type" and value is not None}
    name = function.get("name")
    if not isinstance(name, str) or not re.fullmatch(NAME_CHARACTER + "{1,128}", name):
        raise LaminaError(
            f"{place} needs a name of 1 to 128 letters, digits and _.:-, not {reprlib.repr(name)}"
        )
    # Templates take it for granted that both are there.
    if not isinstance(function.setdefault("description", ""), str):
        raise LaminaError(f"the description of {place} must be a string")
    schema = function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise LaminaError(f"the parameters of {place} must be a JSON Schema of the type object")
    return function


def _described(tool: Any, place: str) -> dict[str, Any]:
    try:
        schema = pydantic.TypeAdapter(tool).json_schema()
    except (pydantic.PydanticUserError, NameError) as error:
        raise LaminaError(f"{place} has no JSON Schema: {str(error).splitlines()[0]}") from None
    if "$ref" in schema:  # a class that refers to itself, whose fields a template would not find
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    description = schema.pop("description", None) if isinstance(tool, type) else getdoc(tool)
    return {"name": getattr(tool, "__name__", None), "description": description, "parameters": schema}


def _closed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """JSON Schema allows keys that it does not list, but no function takes an argument that it lacks."""
    match {"type": "object", "required": [], **schema}:
        case {"properties": {**listed}, "required": [*required]} if (
            not _WIDENS_AN_OBJECT & schema.keys() and all(str(key) in listed for key in required)
        ):
            return {"type": "object", **schema, "additionalProperties": False}
    return {"type": "object", **schema}
