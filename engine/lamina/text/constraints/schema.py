"""JSON Schema as a Lark expression."""

import json
from typing import Any

from lamina.errors import LaminaError
from lamina.options.constraints import schema_text
from lamina.text.constraints.guidance import fault_in, one_line

_WHITESPACE = r" |\n[ \t]{0,40}"


def json_rule(schema: Any) -> str:
    schema = json.loads(schema_text(schema))
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    rule = "%json " + json.dumps(schema | {"x-guidance": {"whitespace_pattern": _WHITESPACE}})
    if fault := fault_in(f"start: {rule}"):
        raise LaminaError(f"json_schema: {one_line(fault)}")
    return rule
