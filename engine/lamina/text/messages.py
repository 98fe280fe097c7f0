"""The shape of a conversation."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from lamina.errors import LaminaError

type Message = Mapping[str, Any]
"""`{"role": "user", "content": "Hi"}`. Any other key, such as `tool_calls`, goes to the template."""

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class CallArguments(dict[str, Any]):
    """Arguments that came as JSON text. Some templates want an object and some want text, so this is both."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, other: str) -> str:
        return str(self) + other

    def __radd__(self, other: str) -> str:
        return other + str(self)


def check_messages(messages: Sequence[Message]) -> list[Message]:
    """The messages as templates expect them. Content is text, or None in a message that only calls tools."""
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes) or not messages:
        raise LaminaError('messages must be a non-empty list, such as [{"role": "user", "content": "Hi"}]')
    return [_check_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _check_message(message: Message, place: str) -> Message:
    if not isinstance(message, Mapping):
        raise LaminaError(
            f"{place} must be a dict with a role and content, not of type {type(message).__name__}"
        )
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise LaminaError(f"{place} needs a role, such as 'system', 'user' or 'assistant'")
    # Clients send None and [] for what is absent. A template would print "None", or look for a call.
    checked = {key: value for key, value in message.items() if value is not None}
    if calls := checked.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise LaminaError(f"{place}.tool_calls must be a list, not of type {type(calls).__name__}")
        checked["tool_calls"] = [_call(call, f"{place}.tool_calls[{at}]") for at, call in enumerate(calls)]
    elif message["role"] in ("assistant", "tool") and "content" in message:  # such as a tool's None
        checked.setdefault("content", "")
    elif "content" not in checked:
        raise LaminaError(f"{place} has no content")
    checked["content"] = _text(checked["content"], place) if "content" in checked else None
    # Templates differ in what they call it, so transformers fills in both names.
    if reasoning := [checked[key] for key in _REASONING_KEYS if key in checked]:
        checked = {"thinking": reasoning[0], **checked, "reasoning_content": reasoning[0]}
    return checked


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise LaminaError(
            f"the content of {place} must be a string or a list, not of type {type(content).__name__}"
        )
    for index, part in enumerate(content):
        if not (
            isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        ):
            raise LaminaError(
                f'{place}.content[{index}] must be {{"type": "text", "text": "..."}}: only text is supported'
            )
    return "".join(part["text"] for part in content)


def _call(call: Any, place: str) -> Mapping[str, Any]:
    if not isinstance(call, Mapping):
        raise LaminaError(f"{place} must be a dict, not of type {type(call).__name__}")
    if "function" in call:
        return {**call, "function": _call(call["function"], f"{place}.function")}
    if not isinstance(call.get("arguments"), str):
        return call
    try:
        arguments = json.loads(call["arguments"].strip() or "{}")
    except ValueError as error:
        raise LaminaError(f"{place}.arguments is not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise LaminaError(f"{place}.arguments must be a JSON object, not {call['arguments']!r:.60}")
    return {**call, "arguments": CallArguments(arguments)}
