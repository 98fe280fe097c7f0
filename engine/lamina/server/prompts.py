"""The shapes in which prompts come."""

from typing import Any

from lamina.server.call import Call
from lamina.server.faults import Fault

# No real text comes near this. Past it, a prompt is refused without the long work of counting its tokens.
MOST_BYTES_FOR_A_TOKEN, ALWAYS_READ_BYTES = 64, 1 << 20


def split_prompts(given: Any, field: str) -> list[Any]:
    """One prompt is text, or a list with ids in it. Any other list holds several."""
    if isinstance(given, str) or (isinstance(given, list) and any(type(part) is int for part in given)):
        return [given]
    if not isinstance(given, list) or not given or not all(isinstance(one, str | list) for one in given):
        raise Fault.at(field, "it must be a string, a list of token ids, or a list of one or more of those")
    return given


def prompt_ids(call: Call, prompt: str | list[Any], special: bool) -> list[Any]:
    """Only a prompt that starts with text gets a BOS token."""
    ids: list[Any] = []
    for index, part in enumerate([prompt] if isinstance(prompt, str) else prompt):
        if isinstance(part, str):
            ids += call.llm.tokenizer.encode(part, False if index else None, special, add_eos=False)
        else:
            ids.append(part)
    return ids


def refuse_oversized(call: Call, size: int) -> None:
    """`size` is that of one prompt, in characters or bytes."""
    context = call.llm.context
    if size > max(MOST_BYTES_FOR_A_TOKEN * context, ALWAYS_READ_BYTES):
        cause = f"the prompt is too long: it has {size} characters, and the context holds {context} tokens"
        raise Fault.at(call.subject, cause, "context_length_exceeded")
