"""The caller's side of a request: waiting for it, and turning its tokens into text."""

import contextlib
from collections.abc import Iterator

from lamina.results import Completion, Piece, Timings
from lamina.runtime.engine import Engine
from lamina.runtime.request import Request
from lamina.text import Tokenizer


@contextlib.contextmanager
def submitted(engine: Engine, requests: list[Request]) -> Iterator[None]:
    """Whatever ends the block early, such as Ctrl-C or a closed stream, cancels what is left."""
    try:
        for request in requests:
            if not request.needs_steps:
                request.finish("length")
        engine.submit(requests)
        yield
    finally:
        engine.cancel(requests)


def wait_for(request: Request, tokenizer: Tokenizer) -> Completion:
    request.next_token()
    decoder = tokenizer.decoder(request.prompt_ids)
    text = "".join(decoder.push(token) for token in request.token_ids if token not in request.stop_reasons)
    return _completion(request, text + decoder.finish())


def pieces(request: Request, tokenizer: Tokenizer) -> Iterator[Piece]:
    decoder, texts = tokenizer.decoder(request.prompt_ids), []
    while (token := request.next_token()) is not None:
        texts.append(decoder.push(token))
        yield Piece(texts[-1], [token])
    rest = decoder.finish()
    completion = _completion(request, "".join(texts) + rest)
    yield Piece(rest, completion.token_ids[len(texts) :], completion)


def _completion(request: Request, text: str) -> Completion:
    assert request.stop_reason
    seconds = request.token_seconds or [0.0]
    return Completion(
        text=text,
        stop_reason=request.stop_reason,
        token_ids=request.token_ids,
        prompt_ids=request.prompt_ids,
        logprobs=request.logprobs if request.options.logprobs else None,
        settings=request.options,
        timings=Timings(request.token_seconds, first_token=seconds[0], total=seconds[-1]),
    )
