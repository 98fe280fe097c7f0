"""The log-probabilities of several continuations of one context."""

from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field

from lamina.options.generate import ScoreOptions
from lamina.server.call import Calling
from lamina.server.prompts import refuse_oversized
from lamina.server.settings import Sharing, read_options

router = APIRouter()


class ScoreBody(Sharing):
    context: str | list[int]
    continuations: Annotated[list[str | list[int]], Field(min_length=1)]


@router.post("/score")
async def score(call: Calling) -> Response:
    body = call.read(ScoreBody, "continuations")
    options = read_options(call, body, ScoreOptions)
    call.queue(len(body.continuations))
    refuse_oversized(call, len(body.context) + max(map(len, body.continuations)))
    scores = await call.llm.ascore_batch([(body.context, one) for one in body.continuations], **options)
    fields = "logprob", "token_logprobs", "token_ids", "is_greedy"
    rows = [
        {"index": index} | {name: getattr(one, name) for name in fields} for index, one in enumerate(scores)
    ]
    return call.timed_reply({"model": call.service.alias, "scores": rows})
