"""The log-probabilities of several continuations of one context."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field

from lamina.options.generate import ScoreOptions
from lamina.server.call import Call, Calling, Ids
from lamina.server.prompts import refuse_oversized
from lamina.server.settings import Sharing, read_options

router = APIRouter()


class ScoreBody(Sharing):
    context: str | Ids
    continuations: Annotated[list[str | Ids], Field(min_length=1, fail_fast=True)]


@router.post("/score")
async def score(call: Calling) -> Response:
    body = call.read(ScoreBody, "context")
    options = read_options(call, body, ScoreOptions)
    call.queue(len(body.continuations), "continuations")
    refuse_oversized(call, len(body.context))
    call.subject = "continuations" if await asyncio.to_thread(_is_sound, call, body.context) else "context"
    refuse_oversized(call, max(map(len, body.continuations)))
    scores = await call.llm.ascore_batch([(body.context, one) for one in body.continuations], **options)
    fields = "logprob", "token_logprobs", "token_ids", "is_greedy"
    rows = [
        {"index": index} | {name: getattr(one, name) for name in fields} for index, one in enumerate(scores)
    ]
    return call.timed_reply({"model": call.service.alias, "scores": rows})


def _is_sound(call: Call, context: str | list[int]) -> bool:
    """So that an error in a pair is laid at the right field."""
    tokenizer = call.llm.tokenizer
    ids = (
        tokenizer.encode(context, add_eos=False) if isinstance(context, str) else tokenizer.check_ids(context)
    )
    return 0 < len(ids) <= call.llm.context
