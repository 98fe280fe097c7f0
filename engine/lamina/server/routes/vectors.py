"""Embeddings and reranking."""

import asyncio
import base64
import math
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field, PositiveInt

from lamina.options import EmbedOptions, RerankOptions
from lamina.server.call import MAX_ITEMS, Call, Calling
from lamina.server.faults import Fault
from lamina.server.prompts import refuse_oversized, split_prompts
from lamina.server.replies import Json, reply
from lamina.server.settings import Sharing, read_options

router = APIRouter()


class EmbeddingBody(Sharing):
    input: Any = Field(validation_alias=AliasChoices("input", "content"))
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None


class RerankBody(Sharing):
    query: str
    documents: Annotated[list[str], Field(min_length=1)]
    top_n: PositiveInt | None = None
    return_documents: bool = False


@router.post("/v1/embeddings")
async def embeddings(call: Calling) -> Response:
    body, texts, options = _read(call)
    if options.get("pooling") == "none":
        raise Fault.at("pooling", "OpenAI's shape has one vector for each text; use /embedding")

    def encoded(vector: np.ndarray) -> Any:
        if body.dimensions:  # cut short, and brought back to the length that it had
            kept = vector[: body.dimensions]
            vector = kept * (np.linalg.norm(vector) / (np.linalg.norm(kept) or 1))
        return (
            base64.b64encode(vector.astype("<f4")).decode()
            if body.encoding_format == "base64"
            else vector.tolist()
        )

    def answer(vectors: np.ndarray) -> Response:
        data = [
            {"object": "embedding", "index": at, "embedding": encoded(one)} for at, one in enumerate(vectors)
        ]
        usage = _usage(
            call, [options.get("prefix", "") + one if isinstance(one, str) else one for one in texts]
        )
        return call.timed_reply({"object": "list", "model": call.service.alias, "data": data, "usage": usage})

    return await asyncio.to_thread(answer, await call.in_turn(call.llm.aembed, texts, **options))


@router.post("/embedding")
@router.post("/embeddings")
async def native_embeddings(call: Calling) -> Response:
    _, texts, options = _read(call)

    def answer(vectors: Any) -> Response:
        return reply(
            [{"index": at, "embedding": np.atleast_2d(one).tolist()} for at, one in enumerate(vectors)]
        )

    return await asyncio.to_thread(answer, await call.in_turn(call.llm.aembed, texts, **options))


@router.post("/rerank")
@router.post("/reranking")
@router.post("/v1/rerank")
@router.post("/v1/reranking")
async def rerank(call: Calling) -> Response:
    body = call.read(RerankBody, "documents")
    options = _admit(call, body, RerankOptions, [body.query, *body.documents])
    ranked = await call.in_turn(call.llm.arerank, body.query, body.documents, **options)

    def answer() -> Response:
        results = [
            {"index": one.index, "relevance_score": (1 + math.tanh(one.score / 2)) / 2, "log_odds": one.score}
            | ({"document": {"text": one.document}} if body.return_documents else {})
            for one in ranked[: body.top_n]
        ]
        usage = _usage(call, [f"{body.query} {document}" for document in body.documents])
        return call.timed_reply(
            {"object": "list", "model": call.service.alias, "results": results, "usage": usage}
        )

    return await asyncio.to_thread(answer)


def _read(call: Call) -> tuple[EmbeddingBody, list[Any], Json]:
    body, width = call.read(EmbeddingBody, "input"), call.llm.budget.width
    if len(texts := split_prompts(body.input, "input")) > MAX_ITEMS:
        raise Fault.at("input", f"there are {len(texts)} texts, and the limit is {MAX_ITEMS}")
    if body.dimensions and body.dimensions > width:
        raise Fault.at("dimensions", f"the model's vectors have only {width}")
    return body, texts, _admit(call, body, EmbedOptions, texts)


def _admit(call: Call, body: Sharing, kind: type, texts: list[Any]) -> Json:
    options = read_options(call, body, kind)
    call.queue()
    if not options.get("truncate"):
        refuse_oversized(call, max(map(len, texts)))
    return options


def _usage(call: Call, texts: list[Any]) -> Json:
    ids = (call.llm.tokenizer.encode(text) if isinstance(text, str) else text for text in texts)
    count = sum(min(len(one), call.llm.context) for one in ids)
    return {"prompt_tokens": count, "total_tokens": count}
