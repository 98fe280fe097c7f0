"""The tokenizer and the chat template. The second names of fields are those that lm-eval sends."""

import asyncio
from typing import Any

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field

from lamina.options import ChatOptions, parse
from lamina.server.call import Body, Calling, Ids
from lamina.server.replies import reply
from lamina.server.routes.chat import ChatBody, read_chat
from lamina.text import Tokenizer
from lamina.text.tools import ChatTurn

router = APIRouter()


class TokenizeBody(Body):
    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(False, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: Ids


@router.post("/tokenize")
async def tokenize(call: Calling) -> Response:
    body, tokenizer = call.read(TokenizeBody, "content"), call.llm.tokenizer
    call.queue()

    def answer() -> Response:
        ids = tokenizer.encode(body.content, None if body.add_special else False, body.parse_special)
        pieces = ({"id": token, "piece": _piece(tokenizer, token)} for token in ids)
        return call.timed_reply({"tokens": list(pieces) if body.with_pieces else ids})

    return await asyncio.to_thread(answer)


@router.post("/detokenize")
async def detokenize(call: Calling) -> Response:
    body = call.read(DetokenizeBody, "tokens")
    call.queue()
    text = await asyncio.to_thread(call.llm.tokenizer.decode, body.tokens, special=True)
    return call.timed_reply({"content": text, "prompt": text})


@router.post("/apply-template")
async def apply_template(call: Calling) -> Response:
    messages, given = read_chat(call, call.read(ChatBody, "messages"))
    options, tokenizer = parse(ChatOptions, given), call.llm.tokenizer
    call.queue()

    def answer() -> Response:
        ids = ChatTurn(tokenizer, messages, options, options.template_arguments).prompt_ids
        added = len(tokenizer.encode("", add_eos=False))  # a BOS token, which /completion puts back
        return call.timed_reply({"prompt": tokenizer.decode(ids[added:], special=True), "tokens": ids})

    return await asyncio.to_thread(answer)


@router.get("/tokenizer_info")
async def tokenizer_info(call: Calling) -> Response:
    tokenizer = call.llm.tokenizer
    return reply(spelled_ends(tokenizer) | {"chat_template": tokenizer.chat_template})


def spelled_ends(tokenizer: Tokenizer) -> dict[str, str | None]:
    ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    return {name: None if token is None else tokenizer.piece(token) for name, token in ids.items()}


def _piece(tokenizer: Tokenizer, token: int) -> Any:
    try:
        return tokenizer.token_bytes(token).decode() or tokenizer.piece(token)
    except UnicodeDecodeError:
        return list(tokenizer.token_bytes(token))
