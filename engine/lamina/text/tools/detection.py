"""Which formats a chat template uses."""

import re
from collections.abc import Mapping
from typing import Any

from lamina.errors import LaminaError
from lamina.text.messages import Message
from lamina.text.tokenizer import Tokenizer
from lamina.text.tools.formats import CALL_FORMATS, ID, REASONING_FORMATS, CallFormat, ReasoningFormat, pieces
from lamina.tool_call import ToolCall

PROBE_NAME = "probe_tool"
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {"name": PROBE_NAME, "description": "A tool.", "parameters": _PARAMETERS},
    }
]
PROBE_QUESTION = {"role": "user", "content": "Hi"}


def reasoning_format(tokenizer: Tokenizer, tools: bool) -> ReasoningFormat | None:
    source = tokenizer.template_source(tools=tools) or ""
    return next((form for form in REASONING_FORMATS if (form.sign or form.close) in source), None)


def call_format(tokenizer: Tokenizer, template_arguments: Mapping[str, Any]) -> CallFormat:
    """Has the template write a call. Its source would mislead, since many formats share their markers."""
    call = ToolCall("a1b2c3d4e", PROBE_NAME, '{"key": "value"}')
    messages: list[Message] = [
        PROBE_QUESTION,
        {"role": "assistant", "tool_calls": [call.as_dict()]},
        {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": "Done"},
    ]
    try:
        text = tokenizer.render_chat(messages, **{**template_arguments, "tools": PROBE_TOOLS})
    except LaminaError as error:
        raise LaminaError(f"tools cannot be used: {error}") from error
    for form in CALL_FORMATS.values():
        if re.search(_regex(f"{form.header}~{form.begin}~{form.calls[0]}", form.notation.example), text):
            return form
    known = ", ".join(CALL_FORMATS)
    raise LaminaError(f"tools cannot be used: the chat template's format of calls is none of {known}")


def _regex(pattern: str, arguments: str) -> str:
    holes = {"~": r"\s*+", "$name": PROBE_NAME, "$id": ID, "$arguments": re.escape(arguments) + r"\n??"}
    return "".join(
        f"(?:{_regex(piece[1:-1], arguments)})?" if piece[0] == "(" else holes.get(piece, re.escape(piece))
        for piece in pieces(pattern)
    )
