"""The shape of a conversation."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from lamina.errors import LaminaError

Message: TypeAlias = Mapping[str, Any]
"""`{"role": "user", "content": "Hi"}`. Any other key, such as `tool_calls`, goes to the template."""


def check_messages(messages: Sequence[Message]) -> list[Message]:
    """The messages without their None values, which a template would print as "None"."""
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes) or not messages:
        raise LaminaError('messages must be a non-empty list, such as [{"role": "user", "content": "Hi"}]')
    return [_check_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _check_message(message: Message, place: str) -> Message:
    if not isinstance(message, Mapping):
        raise LaminaError(
            f"{place} must be a dict with a role and content, not of type {type(message).__name__}"
        )
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not role:
        raise LaminaError(f"{place} needs a role, such as 'system', 'user' or 'assistant'")
    if content is None and not message.get("tool_calls"):
        raise LaminaError(f"{place} has no content")
    if not isinstance(content, str | None):
        raise LaminaError(f"the content of {place} must be a string, not of type {type(content).__name__}")
    return {key: value for key, value in message.items() if value is not None}
