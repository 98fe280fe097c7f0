"""One sequence's work, from when it is queued until it ends."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lamina.results import TopLogprobs
from lamina.runtime.extension import SelfExtend
from lamina.runtime.sampling import ROW_SIZE, Sampler, Turn
from lamina.runtime.selection import NO_ADAPTERS, Selection

PENDING = 1 << 30  # plus an output's index, this stands for the token that the step before draws there
SHARED, SALTED = "", "salted:"  # the usual scope of the prefix cache, and how those of a `cache_salt` begin
GREEDY = np.zeros(ROW_SIZE, np.int32).tobytes()


class Prompt(NamedTuple):
    ids: list[int]
    embeddings: Mapping[int, np.ndarray]  # by the negative ids that stand for them
    scope: str  # only requests of one scope, and with the same adapters, share pages
    adapters: Selection = NO_ADAPTERS

    @property
    def is_shared(self) -> bool:
        """Whether later calls can find its pages."""
        return self.scope == SHARED or self.scope.startswith(SALTED)


class Detail(NamedTuple):
    """What a sampler that is not plain tells about an output."""

    top: TopLogprobs
    surprise: float


class Request:
    """Wants an output at each of the slots from `next_output` to `end`, which scores the token after it.

    The engine's thread fills it in and calls `notify`. The caller's reads it then.
    """

    def __init__(self, prompt: Prompt, first_output: int, end: int) -> None:
        self.prompt, self.next_output, self.end = prompt, first_output, end
        # What the model sees. It only grows: to take tokens back, a request replaces the list.
        self.tokens = list(prompt.ids)
        self.follows = False  # it shares much with the request before it, so it belongs on the same replica
        self.landmark = 0  # a length from which later requests are likely to go on in another way
        self.sampler: Sampler | None = None  # if its outputs need more than `settings`
        self.settings, self.first_draw = GREEDY, 0  # a plain sampler's row, and the slot of draw number 0
        self.output_start = len(self.tokens)
        self.extension: SelfExtend | None = None
        self.can_draft = False
        self.logits: np.ndarray | None = None  # if the caller sets this, it gets every output's logits
        self.prompt_logprobs: list[float] = []
        self.prompt_top_logprobs: list[TopLogprobs] = []
        self.is_greedy = True

        self.notify: Callable[[Request], object] = id
        self.is_over, self.is_done = False, False  # only a request that was cancelled is never done
        self.error: Exception | None = None
        self.tokenizing = self.queued_at = self.started_at = self.ended_at = self.compiling = 0.0
        self.token_times: list[float] = []
        self.reused_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self.drafting = 0.0

    def turn(self, slot: int) -> Turn:
        """Called once every earlier output has been accepted."""
        assert self.sampler
        return Turn(self.sampler, (), 0, (), target=max(self.tokens[slot + 1], 0))

    def foresee(self, draft: Sequence[int]) -> tuple[list[int], list[Turn]]:
        """As much of a draft as could be drawn and gone on from. With a `sampler`, also the turns before and
        after each of those tokens, as if it had been accepted."""
        return list(draft), []

    def accept(self, slot: int, token: int, logprob: float, detail: Detail | None, now: float) -> None:
        self.prompt_logprobs.append(logprob)
        if detail:
            self.prompt_top_logprobs.append(detail.top)
        self.is_greedy &= token == self.tokens[slot + 1]
        if slot + 1 == self.end:
            self.finish()

    def finish(self, error: Exception | None = None) -> None:
        if not self.is_done:
            self.error, self.ended_at = error, time.perf_counter()
            self.is_over = self.is_done = True
            self.notify(self)
