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
from lamina.server.prompts import prompt_ids, refuse_oversized, split_prompts
from lamina.server.replies import Json, reply
from lamina.server.settings import Sharing, read_options

router = APIRouter()
NORMS = {-1: "none", 1: "l1", 2: "l2"}  # by llama.cpp's numbers


class EmbeddingBody(Sharing):
    input: Any = Field(validation_alias=AliasChoices("input", "content"))
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    embd_normalize: Literal[-1, 1, 2] | None = None
    parse_special: bool = True


class RerankBody(Sharing):
    query: str
    documents: Annotated[list[str], Field(min_length=1, validation_alias=AliasChoices("documents", "texts"))]
    top_n: PositiveInt | None = None
    return_documents: bool = False
    return_text: bool = False


@router.post("/v1/embeddings")
async def embeddings(call: Calling) -> Response:
    body, texts, options = await _read(call)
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
        usage = _usage(call, texts)
        return call.timed_reply({"object": "list", "model": call.service.alias, "data": data, "usage": usage})

    return await asyncio.to_thread(answer, await call.in_turn(call.llm.aembed, texts, **options))


@router.post("/embedding")
@router.post("/embeddings")
async def native_embeddings(call: Calling) -> Response:
    _, texts, options = await _read(call)

    def answer(vectors: Any) -> Response:
        rows = (np.atleast_2d(one).tolist() for one in vectors)
        return reply([{"index": at, "embedding": one} | call.notes() for at, one in enumerate(rows)])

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
        if "texts" in call.json():  # Text Embeddings Inference's shape
            return reply([
                {"index": one.index, "score": _probability(one.score)}
                | ({"text": one.document} if body.return_text else {})
                for one in ranked[: body.top_n]
            ])  # fmt: skip
        results = [
            {"index": one.index, "relevance_score": _probability(one.score), "log_odds": one.score}
            | ({"document": {"text": one.document}} if body.return_documents else {})
            for one in ranked[: body.top_n]
        ]
        usage = _usage(call, [call.llm.tokenizer.encode(f"{body.query} {one}") for one in body.documents])
        return call.timed_reply(
            {"object": "list", "model": call.service.alias, "results": results, "usage": usage}
        )

    return await asyncio.to_thread(answer)


def _probability(log_odds: float) -> float:
    return (1 + math.tanh(log_odds / 2)) / 2


async def _read(call: Call) -> tuple[EmbeddingBody, list[list[int]], Json]:
    body, width = call.read(EmbeddingBody, "input"), call.llm.budget.width
    if len(texts := split_prompts(body.input, "input")) > MAX_ITEMS:
        raise Fault.at("input", f"there are {len(texts)} texts, and the limit is {MAX_ITEMS}")
    if body.dimensions and body.dimensions > width:
        raise Fault.at("dimensions", f"the model's vectors have only {width}")
    options = _admit(call, body, EmbedOptions, texts)
    if body.embd_normalize:
        options.setdefault("norm", NORMS[body.embd_normalize])
    prefix = options.pop("prefix", "")

    def ids(text: str | list[Any]) -> list[int]:
        if isinstance(text, str):
            return call.llm.tokenizer.encode(prefix + text, special=body.parse_special)
        if prefix:
            raise Fault.at("prefix", "it cannot be put before ids")
        return prompt_ids(call, text, body.parse_special)

    return body, await call.in_turn(asyncio.to_thread, list, map(ids, texts)), options


def _admit(call: Call, body: Sharing, kind: type, texts: list[Any]) -> Json:
    options = read_options(call, body, kind)
    call.queue()
    if not options.get("truncate"):
        refuse_oversized(call, max(map(len, texts)))
    return options


def _usage(call: Call, texts: list[list[int]]) -> Json:
    count = sum(min(len(ids), call.llm.context) for ids in texts)
    return {"prompt_tokens": count, "total_tokens": count}
