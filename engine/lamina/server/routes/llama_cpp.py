"""llama.cpp's own completions."""

import asyncio
import contextlib
import functools
import operator
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from lamina.options import GenerateOptions
from lamina.results import Completion, Piece
from lamina.server.call import Body, Calling
from lamina.server.generation import Generation
from lamina.server.logprobs import by_token
from lamina.server.prompts import refuse_oversized
from lamina.server.replies import Json, event_stream, reply, timings
from lamina.server.settings import Generating, as_llama_cpp, read_options
from lamina.server.stops import find_stop

router = APIRouter()
STOP_TYPES = {"eos": "eos", "turn": "eos", "stop": "word", "length": "limit"}


class NativeBody(Generating):
    return_tokens: bool = False
    response_fields: Annotated[list[str], Field(max_length=64)] | None = None


class CompletionBody(NativeBody):
    prompt: Any
    parse_special: bool = True


class ExtraFile(Body):
    filename: str = "tmp"
    text: str


class InfillBody(NativeBody):
    input_prefix: str
    input_suffix: str
    input_extra: list[ExtraFile] | None = None
    prompt: str = ""  # the start of the middle


@router.post("/completion")
@router.post("/completions")
async def completion(call: Calling) -> Response:
    body = call.read(CompletionBody, "prompt")
    options = read_options(call, body, GenerateOptions)
    generation = await Generation.of_prompts(call, body, options, body.prompt, body.parse_special)
    return await _answer(generation, body)


@router.post("/infill")
async def infill(call: Calling) -> Response:
    body = call.read(InfillBody, "input_prefix")
    options = read_options(call, body, GenerateOptions) | {"suffix": body.input_suffix}
    generation = Generation(call, body, options)
    refuse_oversized(call, len(call.content))
    files = [(file.filename, file.text) for file in body.input_extra or ()]
    texts = body.input_prefix + body.prompt, body.input_suffix
    generation.requests = [
        {"prompt": await asyncio.to_thread(call.llm.tokenizer.apply_infill, *texts, files)}
    ]
    return await _answer(generation, body)


async def _answer(generation: Generation, body: NativeBody) -> Response:
    if body.stream:
        return event_stream(_events(generation, body, await generation.stream()))
    completions = await generation.finish()

    def written() -> Response:
        results = [_result(generation, body, index, one, one) for index, one in enumerate(completions)]
        return reply(results if len(results) > 1 else results[0])

    return await asyncio.to_thread(written)


async def _events(
    generation: Generation, body: NativeBody, pieces: AsyncIterator[Piece]
) -> AsyncIterator[Json]:
    async for piece in pieces:
        pace = generation.paces[piece.index]
        if piece.text or piece.token_ids:
            event = _news(generation, piece.index, piece) | {"stop": False, "tokens_predicted": pace.tokens}
            yield event | {"timings": pace.timings()} if body.timings_per_token else event
        if piece.completion:
            yield _result(generation, body, piece.index, Piece("", []), piece.completion)


def _news(generation: Generation, index: int, output: Completion | Piece) -> Json:
    news = {"index": index, "content": output.text, "tokens": output.token_ids, "id_slot": generation.slot.id}
    if output.logprobs is not None:
        news["completion_probabilities"] = by_token(generation.call.llm.tokenizer, output)
    return news


def _result(
    generation: Generation, body: NativeBody, index: int, unsent: Completion | Piece, ended: Completion
) -> Json:
    call, tokenizer = generation.call, generation.call.llm.tokenizer
    length = len(ended.prompt_ids) + len(ended.token_ids)
    result = _news(generation, index, unsent) | {
        "tokens": unsent.token_ids if body.return_tokens else [],
        "stop": True,
        "model": call.service.alias,
        "tokens_predicted": len(ended.token_ids),
        "tokens_evaluated": len(ended.prompt_ids),
        "tokens_cached": len(ended.cached_ids),
        "generation_settings": as_llama_cpp(ended.settings),
        "prompt": tokenizer.decode(ended.prompt_ids, special=True),
        "has_new_line": "\n" in ended.text,
        "truncated": ended.dropped is not None
        or (ended.stop_reason == "length" and length >= call.llm.context),
        "stop_type": STOP_TYPES[ended.stop_reason],
        "stopping_word": find_stop(tokenizer, ended).word,
        "timings": timings(ended),
    }
    return (_picked(result, body.response_fields) if body.response_fields else result) | call.notes()


def _picked(result: Json, paths: list[str]) -> Json:
    picked = {}
    for path in paths:
        with contextlib.suppress(KeyError, TypeError):
            picked[path] = functools.reduce(operator.getitem, path.split("/"), result)
    return picked
