"""One sequence's work, from when it is queued until it ends."""

import queue
import time
from collections.abc import Mapping

import numpy as np

from lamina.options import GenerateOptions
from lamina.results import StopReason
from lamina.runtime.forks import refuse_forked_child
from lamina.runtime.sampling import request_key


class Request:
    """The engine's thread fills it in. The caller's reads it after each event."""

    def __init__(
        self,
        prompt_ids: list[int],
        options: GenerateOptions,
        context: int,
        stop_reasons: Mapping[int, StopReason],
        streams: bool = False,
    ) -> None:
        self.prompt_ids, self.options, self.key = (
            prompt_ids,
            options,
            request_key(options.seed or 0, prompt_ids),
        )
        self.tokens = list(prompt_ids)  # the last may stand for one that a running step has yet to draw
        self.logprobs: list[float] = []
        # If the caller sets this, it gets every row's logits, and no token is drawn.
        self.logits: np.ndarray | None = None
        self.logit_rows = 0  # asked of the steps so far

        room = context - len(prompt_ids)
        self.max_tokens = room if options.max_tokens is None else min(room, options.max_tokens)
        self.stop_reasons = {} if options.ignore_eos else stop_reasons
        self.stop_reason: StopReason | None = None
        self.cancelled, self.streams = False, streams

        # A token if the request streams, then None at the end, or else an error.
        self.events: queue.SimpleQueue[int | BaseException | None] = queue.SimpleQueue()
        self.queued_at = time.perf_counter()
        self.token_seconds: list[float] = []

    @property
    def generated(self) -> int:
        return len(self.logprobs)

    @property
    def draws(self) -> int:
        """The tokens generated, and those on their way."""
        return len(self.tokens) - len(self.prompt_ids)

    @property
    def token_ids(self) -> list[int]:
        return self.tokens[len(self.prompt_ids) :][: self.generated]

    def accept(self, token: int, logprob: float) -> None:
        """Put a token in the place of its stand-in."""
        self.tokens[len(self.prompt_ids) + self.generated] = token
        self.logprobs.append(logprob)
        self.token_seconds.append(time.perf_counter() - self.queued_at)
        if token in self.stop_reasons:
            self.finish(self.stop_reasons[token])
            return
        if self.streams:
            self.events.put(token)
        if self.generated == self.max_tokens:
            self.finish("length")

    def accept_logits(self, start: int, rows: np.ndarray) -> None:
        assert self.logits is not None
        self.logits[start : start + len(rows)] = rows
        if start + len(rows) == len(self.tokens):
            self.finish("length")

    def finish(self, reason: StopReason) -> None:
        self.stop_reason = reason
        self.events.put(None)

    def fail(self, error: BaseException) -> None:
        self.cancelled = True
        self.events.put(error)

    @property
    def is_over(self) -> bool:
        return self.cancelled or self.stop_reason is not None

    @property
    def needs_steps(self) -> bool:
        if self.logits is not None:
            return not self.is_over and self.logit_rows < len(self.tokens)
        return not self.is_over and self.draws < self.max_tokens

    def next_token(self) -> int | None:
        """Wait for a streamed token, or for the end."""
        refuse_forked_child()
        event = self.events.get()
        if isinstance(event, BaseException):
            raise event
        return event
