"""Fitting a conversation to its template, where the template alone would lose or garble part of it."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from lamina.errors import LaminaError
from lamina.text.messages import Message
from lamina.text.quoting import tag

Render = Callable[[Sequence[Message]], str]
_SYSTEM_ROLES = ("system", "developer")


def render_conversation(messages: Sequence[Message], render: Render, name: str, prefill: bool) -> str:
    """With `prefill`, the text stops inside the last message. `name` is the file, for errors."""

    def render_calls(messages: Sequence[Message]) -> str:
        return _render_absent_content(messages, render)

    if not prefill:
        return render_calls(_keep_system(messages, render_calls, name))
    # As in transformers: a tag shows where the message ends, and the space whether it was trimmed.
    end = tag(len(messages))
    messages = [*messages[:-1], _extended(messages[-1], end + " ")]
    text, found, rest = render_calls(_keep_system(messages, render_calls, name)).rpartition(end)
    if not found:
        raise LaminaError(f"{name}: the chat template leaves out the last message, so it cannot be continued")
    return (text if rest.startswith(" ") else text.rstrip()).replace(end, "")


def _extended(message: Message, text: str) -> Message:
    return {**message, "content": (message["content"] or "") + text}


def _render_absent_content(messages: Sequence[Message], render: Render) -> str:
    """Some templates print tool calls only if the content is None. Others print "None", or fail on it."""
    if all(message["content"] is not None for message in messages):
        return render(messages)
    try:
        with_empty = render([_extended(message, "") for message in messages])
    except LaminaError:
        return render(messages)
    with suppress(LaminaError):
        if (with_none := render(messages)).count("None") <= with_empty.count("None"):
            return with_none
    return with_empty


def _keep_system(messages: Sequence[Message], render: Render, name: str) -> Sequence[Message]:
    """The messages, with each system prompt that the template refuses or drops moved to where it prints."""
    places = [index for index, message in enumerate(messages) if message["role"] in _SYSTEM_ROLES]
    if not places:
        return messages
    wanted = [index for index in places if (messages[index]["content"] or "").strip()]
    tagged = list(messages)
    for index in wanted:
        tagged[index] = _extended(messages[index], tag(index))
    errors: list[LaminaError] = []

    def lost_in(attempt: Sequence[Message]) -> list[int]:
        try:
            text = render(attempt)
        except LaminaError as error:
            errors.append(error)
            return places
        return [index for index in wanted if tag(index) not in text]

    if not (lost := lost_in(tagged)):
        return messages
    if any(messages[index]["role"] == "developer" for index in lost):
        messages, tagged = _as_system(messages), list(_as_system(tagged))
        if not (lost := lost_in(tagged)):
            return messages
    if not (still_lost := lost_in(_folded(tagged, lost))):
        return _folded(messages, lost)
    if errors:
        raise errors[0]
    raise LaminaError(f"{name}: the chat template leaves out the system prompt in messages[{still_lost[0]}]")


def _as_system(messages: Sequence[Message]) -> Sequence[Message]:
    return [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]


def _folded(messages: Sequence[Message], places: Collection[int]) -> list[Message]:
    """The messages at `places` become the user's, and join the user's messages beside them."""
    places = set(places)
    turns: list[list[Message]] = []
    for index, message in enumerate(messages):
        if index in places:
            message = {"role": "user", "content": message["content"]}
        beside = index in places or index - 1 in places
        if beside and turns and turns[-1][-1]["role"] == message["role"] == "user":
            turns[-1].append(message)
        else:
            turns.append([message])
    return [turn[0] if len(turn) == 1 else _joined(turn) for turn in turns]


def _joined(turn: Sequence[Message]) -> Message:
    return {**turn[-1], "content": "\n\n".join(filter(None, (message["content"] for message in turn)))}
