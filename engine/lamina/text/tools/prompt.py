"""The prompt of a turn, and where it leaves the model."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from lamina.text.messages import Message
from lamina.text.tokenizer import Tokenizer
from lamina.text.tools.detection import PROBE_NAME, PROBE_QUESTION, PROBE_TOOLS
from lamina.text.tools.formats import CallFormat, ReasoningFormat
from lamina.text.tools.markers import Markers
from lamina.text.tools.plan import Start

_TAIL_TOKENS = 48  # enough for any marker and the whitespace after it, at one token a byte


def prompt_ids(
    tokenizer: Tokenizer, messages: Sequence[Message], form: CallFormat | None, arguments: Mapping[str, Any]
) -> list[int]:
    if not (form and form.unlisted) or PROBE_NAME in tokenizer.render_chat(
        [PROBE_QUESTION], **{**arguments, "tools": PROBE_TOOLS}
    ):
        return tokenizer.apply_chat(messages, **arguments)

    system = [message["content"] for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    listing = "\n\n".join([*system, _listing(arguments["tools"])])
    ids, longer = (
        tokenizer.apply_chat([{"role": "system", "content": text}, *others], **arguments)
        for text in (listing, listing + "x")
    )
    # A message cannot hold control tokens, so the example of a call goes in afterwards.
    example = (form.begin + form.calls[0] + form.end).replace("~", "")
    example = example.replace("$name", "tool_name").replace("$arguments", form.notation.example)
    place = next(index for index, token in enumerate([*ids, None]) if token != longer[index])
    return ids[:place] + tokenizer.encode(example, add_bos=False, special=True) + ids[place:]


def fitted(message: Message, form: ReasoningFormat | None) -> Message:
    """A reply with calls that is sent back as it came, in the shape that templates take."""
    if not message.get("tool_calls"):
        return message
    if form and form.headers and message["content"] and message.get("thinking"):
        # gpt-oss's template shows the text before a call as reasoning, and refuses a message with both.
        return {**message, "thinking": f"{message['thinking']}\n\n{message['content']}", "content": None}
    return {**message, "content": message["content"] or None}  # DeepSeek R1's drops the calls beside ""


def start_of(
    tokenizer: Tokenizer, ids: list[int], last: Message, form: ReasoningFormat | None, markers: Markers
) -> Start:
    """Where the prompt `ids` leaves the model. If the `last` message is the assistant's, it goes on."""
    prefill = last.get("content", "") if last["role"] == "assistant" and not last.get("tool_calls") else ""
    if form is None:
        return Start.IN_ANSWER if prefill else Start.FRESH
    tail = b"".join(
        signed_bytes(tokenizer, token, markers) for token in ids[-_TAIL_TOKENS - len(prefill.encode()) :]
    ).rstrip()
    opened, closed = markers.signed_bytes(form.open), markers.signed_bytes(form.close)
    # What lies further back than this belongs to an earlier message.
    tail = tail[-len(prefill.strip().encode()) - max(len(opened), len(closed)) - 4 * bool(prefill) :]
    if tail.endswith(closed):
        return Start.AFTER_REASONING
    if tail.endswith(opened) or (prefill and tail.rfind(opened) > tail.rfind(closed)):
        return Start.IN_REASONING
    return Start.IN_ANSWER if prefill else Start.FRESH


def signed_bytes(tokenizer: Tokenizer, token: int, markers: Markers) -> bytes:
    sign = markers.signs.get(token)
    return sign.encode(errors="surrogatepass") if sign else tokenizer.token_bytes(token)


def _listing(tools: Sequence[Mapping[str, Any]]) -> str:
    entries = [
        f"### {function['name']}\nDescription: {function['description']}\n\n"
        f"Parameters: {json.dumps(function['parameters'], ensure_ascii=False)}\n\n"
        for function in (tool["function"] for tool in tools)
    ]
    return f"## Tools\nYou can call these tools:\n\n{''.join(entries)}Write a call in exactly this form:\n"
