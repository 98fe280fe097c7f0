"""OpenAI's chat completions."""

import collections
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Response

from lamina.options import ChatOptions
from lamina.results import Completion, Piece
from lamina.server import envelope
from lamina.server.call import Call, Calling
from lamina.server.generation import Generation
from lamina.server.logprobs import by_token
from lamina.server.prompts import refuse_oversized
from lamina.server.replies import FINISH_REASONS, Json, encoded
from lamina.server.settings import read_options
from lamina.text import Tokenizer

router = APIRouter()
_FOR_THE_TEMPLATE = ("reasoning_effort", "add_generation_prompt", "continue_final_message")


class ChatBody(envelope.OpenAiBody):
    messages: list[Any]
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


@router.post("/v1/chat/completions")
@router.post("/chat/completions")
async def chat(call: Calling) -> Response:
    body, tokenizer = call.read(ChatBody, "messages"), call.llm.tokenizer
    messages, options = read_chat(call, body)
    generation = Generation(call, body, options)
    generation.requests = [{"messages": messages}]
    if body.stream:
        return await envelope.streamed(
            generation, body, "chatcmpl", "chat.completion.chunk", Deltas(tokenizer)
        )

    def choice(index: int, completion: Completion) -> Json:
        message = completion.message | {"refusal": None}
        if completion.tool_calls and not completion.text:
            message["content"] = None
        reason, logprobs = FINISH_REASONS[completion.stop_reason], _logprobs(tokenizer, completion)
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reason}

    return await envelope.whole(generation, "chatcmpl", "chat.completion", choice)


def read_chat(call: Call, body: ChatBody) -> tuple[list[Any], Json]:
    """The messages and their options."""
    options, messages = read_options(call, body, ChatOptions), body.messages
    if not options.get("truncate_prompt"):
        refuse_oversized(call, len(encoded([messages, options.get("tools")])))
    variables = {name: value for name in _FOR_THE_TEMPLATE if (value := getattr(body, name)) is not None}
    if body.reasoning_effort == "none":
        options["reasoning"] = False
        del variables["reasoning_effort"]
    options["template_arguments"] = variables | options.get("template_arguments", {})
    if "developer" not in (call.llm.tokenizer.chat_template or ""):  # OpenAI's newer name for the system
        messages = [
            one | {"role": "system"} if isinstance(one, dict) and one.get("role") == "developer" else one
            for one in messages
        ]
    return messages, options


class Deltas:
    """The choices that each piece makes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._calls = tokenizer, collections.Counter[int]()

    def __call__(self, piece: Piece) -> Iterator[Json]:
        def choice(delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
            return {"index": piece.index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

        if piece.index not in self._calls:  # alone, as OpenAI's client counts a first chunk's logprobs twice
            yield choice({"role": "assistant", "content": ""})
        calls = enumerate(piece.tool_calls, self._calls[piece.index])
        self._calls[piece.index] += len(piece.tool_calls)
        news = {
            "content": piece.text,
            "reasoning_content": piece.reasoning,
            "tool_calls": [{"index": index, **call.as_dict()} for index, call in calls],
        }
        delta = {name: value for name, value in news.items() if value}
        logprobs = _logprobs(self._tokenizer, piece)
        if delta or (logprobs and logprobs["content"]):
            yield choice(delta, logprobs)
        if piece.completion:
            yield choice({}, reason=FINISH_REASONS[piece.completion.stop_reason])


def _logprobs(tokenizer: Tokenizer, output: Completion | Piece) -> Json | None:
    """The token that ends a turn is no part of its content."""
    if output.logprobs is None:
        return None
    entries, ended = by_token(tokenizer, output), output.completion if isinstance(output, Piece) else output
    if ended and ended.stop_reason != "length" and entries and not entries[-1]["bytes"]:
        del entries[-1]
    return {"content": entries, "refusal": None}
