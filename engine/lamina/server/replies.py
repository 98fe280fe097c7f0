"""JSON, event streams, and the parts that many replies share."""

import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

from lamina.results import Completion, Piece
from lamina.server.faults import Fault

type Json = dict[str, Any]

FINISH_REASONS = {
    "eos": "stop",
    "turn": "stop",
    "stop": "stop",
    "length": "length",
    "tool_calls": "tool_calls",
}


def encoded(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


def reply(value: Any) -> Response:
    return Response(encoded(value), media_type="application/json")


def refusal(fault: Fault) -> Response:
    return Response(encoded(fault.json), fault.status, fault.headers, "application/json")


def event(value: Json) -> bytes:
    return b"data: %b\n\n" % encoded(value)


def event_stream(values: AsyncIterator[Json], ending: bytes = b"") -> Response:
    """An error is the last event, as the status has already gone."""

    async def lines() -> AsyncIterator[bytes]:
        try:
            async for value in values:
                yield event(value)
        except Exception as error:
            yield event((error if isinstance(error, Fault) else Fault.unexpected(error)).json)
        else:
            yield ending

    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), media_type="text/event-stream", headers=unbuffered)


def usage(completions: Sequence[Completion], samples: int) -> Json:
    """A prompt counts once, however many samples it has."""
    prompts = sum(len(completion.prompt_ids) for completion in completions[::samples])
    outputs = sum(len(completion.token_ids) for completion in completions)
    cached = sum(completion.timings.reused_tokens for completion in completions[::samples])
    return {
        "prompt_tokens": prompts,
        "completion_tokens": outputs,
        "total_tokens": prompts + outputs,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def timings(completion: Completion) -> Json:
    """In llama.cpp's terms, where a rate of output leaves the first token to the prompt's time."""
    taken, count = completion.timings, len(completion.token_ids)
    computed = len(completion.prompt_ids) - taken.reused_tokens
    return {
        "cache_n": taken.reused_tokens,
        **_rates("prompt", computed, computed, taken.prefill),
        **_rates("predicted", count, count - 1, taken.decode),
        "draft_n": taken.drafted_tokens,
        "draft_n_accepted": taken.accepted_tokens,
        "queue_ms": 1e3 * taken.queueing,
        "first_token_ms": 1e3 * taken.first_token,
    }


class Pace:
    """The timings of one stream so far."""

    def __init__(self) -> None:
        self.tokens, self._start = 0, time.perf_counter()

    def add(self, piece: Piece) -> None:
        self.tokens += len(piece.token_ids)

    def timings(self) -> Json:
        return _rates("predicted", self.tokens, self.tokens - 1, time.perf_counter() - self._start)


def _rates(name: str, count: int, timed: int, seconds: float) -> Json:
    is_known = timed > 0 and seconds > 0
    return {
        f"{name}_n": count,
        f"{name}_ms": 1e3 * seconds,
        f"{name}_per_token_ms": 1e3 * seconds / timed if is_known else 0.0,
        f"{name}_per_second": timed / seconds if is_known else 0.0,
    }
