"""OpenAI's completions."""

import functools
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from lamina.options import GenerateOptions
from lamina.options.sampling import MAX_TOP_LOGPROBS
from lamina.results import Completion, Piece
from lamina.server import envelope
from lamina.server.call import Calling
from lamina.server.faults import Fault
from lamina.server.generation import Generation
from lamina.server.logprobs import Columns
from lamina.server.prompts import split_prompts
from lamina.server.replies import FINISH_REASONS, Json
from lamina.server.settings import read_options

router = APIRouter()
DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionBody(envelope.OpenAiBody):
    prompt: Any
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | bool = False
    parse_special: bool = True


@router.post("/v1/completions")
async def completions(call: Calling) -> Response:
    body = call.read(CompletionBody, "prompt")
    scored, count = body.logprobs is not False, body.logprobs if type(body.logprobs) is int else 0
    own = {"logprobs": scored, "top_logprobs": count}
    options = read_options(call, body, GenerateOptions, max_tokens=DEFAULT_MAX_TOKENS, **own)
    options["prompt_logprobs"] = options["logprobs"] and body.echo
    if body.echo and "suffix" in options:
        raise Fault.at("echo", "it cannot be used together with suffix")
    generation = await Generation.of_prompts(call, body, options, body.prompt, body.parse_special)
    choices = Choices(generation, body)
    if body.stream:
        return await envelope.streamed(generation, body, "cmpl", "text_completion", choices.of_piece)
    return await envelope.whole(generation, "cmpl", "text_completion", choices.whole)


class Choices:
    def __init__(self, generation: Generation, body: CompletionBody) -> None:
        self._generation, self._tokenizer = generation, generation.call.llm.tokenizer
        self._prompts, self._echo = split_prompts(body.prompt, "prompt"), body.echo
        self._columns, self._begun = functools.cache(self._new_columns), set[int]()

    def whole(self, index: int, completion: Completion) -> Json:
        logprobs = None
        if completion.logprobs is not None:
            columns = self._columns(index)
            logprobs = columns.with_prompt(completion) if self._echo else columns.of_output(completion)
        return self._choice(index, completion.text, logprobs, completion)

    def of_piece(self, piece: Piece) -> Iterator[Json]:
        if piece.logprobs is not None and self._echo:  # the prompt's come with the last piece, and go first
            yield from [self.whole(piece.index, piece.completion)] if piece.completion else []
        elif piece.logprobs is not None or piece.text or piece.completion:
            logprobs = None if piece.logprobs is None else self._columns(piece.index).of_output(piece)
            yield self._choice(piece.index, piece.text, logprobs, piece.completion)

    def _choice(self, index: int, text: str, logprobs: Json | None, ended: Completion | None) -> Json:
        if self._echo and index not in self._begun:
            self._begun.add(index)
            text = self._prompt_text(index) + text
        reason = ended and FINISH_REASONS[ended.stop_reason]
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _prompt_text(self, index: int) -> str:
        given = self._prompts[index // self._generation.samples]
        if isinstance(given, str):
            return given
        # Not `decode`, as the output may complete the last character.
        return "".join(map(self._tokenizer.decoder(special=True).push, self._ids(index)))

    def _ids(self, index: int) -> list[int]:
        prompt = self._generation.requests[index // self._generation.samples]["prompt"]
        return self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt

    def _new_columns(self, index: int) -> Columns:
        return Columns(self._tokenizer, self._ids(index), self._prompt_text(index))
