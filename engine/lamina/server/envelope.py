"""What OpenAI puts around the choices of a chat or a completion."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable

from fastapi import Response

from lamina.results import Completion, Piece
from lamina.server.call import Body
from lamina.server.generation import Generation
from lamina.server.replies import Json, event_stream, reply, timings, usage
from lamina.server.settings import Generating


class StreamOptions(Body):
    include_usage: bool | None = None


class OpenAiBody(Generating):
    stream_options: StreamOptions = StreamOptions()


async def whole(
    generation: Generation, prefix: str, kind: str, choice: Callable[[int, Completion], Json]
) -> Response:
    completions = await generation.finish()

    def written() -> Response:
        choices = [choice(index, completion) for index, completion in enumerate(completions)]
        totals = {"usage": usage(completions, generation.samples), **_details(completions[0])}
        return reply(
            _head(generation, prefix, kind) | {"choices": choices} | totals | generation.call.notes()
        )

    return await asyncio.to_thread(written) if completions[0].logprobs is not None else written()


async def streamed(
    generation: Generation,
    body: OpenAiBody,
    prefix: str,
    kind: str,
    choices: Callable[[Piece], Iterable[Json]],
) -> Response:
    head, pieces = _head(generation, prefix, kind), await generation.stream()

    async def chunks() -> AsyncIterator[Json]:
        async for piece in pieces:
            is_long = piece.completion and piece.completion.prompt_logprobs
            for choice in await asyncio.to_thread(list, choices(piece)) if is_long else choices(piece):
                chunk = head | {"choices": [choice]}
                if piece.completion and choice["finish_reason"]:
                    chunk |= _details(piece.completion) | generation.call.notes()
                elif body.timings_per_token:
                    chunk["timings"] = generation.paces[piece.index].timings()
                yield chunk
        if body.stream_options.include_usage:
            completions = generation.completions
            yield (
                head
                | {"choices": [], "usage": usage(completions, generation.samples)}
                | _details(completions[0])
            )

    return event_stream(chunks(), ending=b"data: [DONE]\n\n")


def _head(generation: Generation, prefix: str, kind: str) -> Json:
    identity = f"{prefix}-{secrets.token_hex(12)}"
    return {
        "id": identity,
        "object": kind,
        "created": int(time.time()),
        "model": generation.call.service.alias,
    }


def _details(completion: Completion) -> Json:
    return {"seed": completion.seed, "timings": timings(completion)}
