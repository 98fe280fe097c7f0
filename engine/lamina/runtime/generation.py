"""A request that draws tokens."""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Protocol, Self

import numpy as np

from lamina.errors import LaminaError
from lamina.options import GenerateOptions
from lamina.results import Completion, StopReason, TopLogprobs
from lamina.runtime.extension import SelfExtend
from lamina.runtime.overflow import Window
from lamina.runtime.request import PENDING, Detail, Prompt, Request
from lamina.runtime.sampling import Sampler, Turn
from lamina.text import Tokenizer
from lamina.text.constraints.tokens import has
from lamina.text.transcript import Transcript

# The next turn of a chat may leave out the prompt's last tokens, such as the opening of a reasoning block.
UNSETTLED_TOKENS = 8


class Constraint(Protocol):
    def mask(self) -> np.ndarray | None: ...

    def accept(self, token: int) -> None: ...

    def rollback(self, count: int) -> None: ...

    def fork(self) -> Self: ...


class Generation(Request):
    def __init__(
        self,
        prompt: Prompt,
        options: GenerateOptions,
        tokenizer: Tokenizer,
        context: int,
        stop_reasons: Mapping[int, StopReason],
        constraints: Sequence[Constraint] = (),
        turn_ends: tuple[str, ...] = (),
    ) -> None:
        super().__init__(prompt, 0, 0)
        self.options, self.streams = options, False
        self.window = Window(options, len(prompt.ids), context)
        self.transcript = Transcript(tokenizer, prompt.ids, options.stop, options.banned, turn_ends)
        self.logprobs: list[float] = []
        self.top_logprobs: list[TopLogprobs] = []
        self.surprises: list[float] = []
        self.bans: list[tuple[int, int, bool]] = []
        self._had_choice: list[bool] = []  # for each token, while there are banned phrases
        self.stop_reason: StopReason = "length"
        self.stop_token: list[int] = []  # which has no text, and is not in the transcript
        self.broken_text = ""  # for a last character that is incomplete
        self._context, self._vocabulary_size = context, len(tokenizer)
        self._stop_reasons, self._constraints = stop_reasons, constraints
        self._max_tokens = sys.maxsize if options.max_tokens is None else options.max_tokens

        sampler = Sampler(options, prompt.ids, tokenizer)
        if sampler.is_plain and not constraints and not options.banned:
            self.settings = sampler.row.tobytes()
        else:
            self.sampler = sampler
        if options.self_extend > 1:
            window = options.self_extend_window
            self.extension = SelfExtend(options.self_extend, window + -window % options.self_extend)
        # Mirostat needs each token's surprise to draw the next, and Self-Extend turns keys between steps.
        self.can_draft = options.draft and not options.mirostat_tau and not self.extension
        self._restart()
        if options.prompt_logprobs:
            if self.window.dropped:
                raise LaminaError("prompt_logprobs needs the whole prompt, but it does not fit the context")
            self.next_output = 0

    def continue_from(self, earlier: Completion) -> None:
        """Be as if this request had made the earlier one's tokens."""
        self.logprobs = list(earlier.logprobs or [math.nan] * len(earlier.token_ids))
        self.top_logprobs = list(earlier.top_logprobs or [[] for _ in earlier.token_ids])
        self.prompt_logprobs = [logprob or 0.0 for logprob in (earlier.prompt_logprobs or [])[1:]]
        self.prompt_top_logprobs = [top or [] for top in (earlier.prompt_top_logprobs or [])[1:]]
        self.surprises, self.bans = list(earlier.state.surprises), list(earlier.state.bans)
        for token in earlier.token_ids:
            if self.options.banned:
                self._mask(self._constraints, len(self.transcript.token_ids))
            self.transcript.push(token)
            for constraint in self._constraints:
                constraint.accept(token)
        self.window.keep, end = earlier.dropped or (self.window.keep,) * 2
        self.window.dropped = end - self.window.keep
        self._restart()

    def turn(self, slot: int) -> Turn:
        if self.tokens[slot + 1] < PENDING:
            return super().turn(slot)
        return self._turn_after([], self._constraints)

    def foresee(self, draft: Sequence[int]) -> tuple[list[int], list[Turn]]:
        tokens, turns = list(itertools.takewhile(self._may_go_on_after, draft)), list[Turn]()
        if not self.sampler or not tokens:
            return tokens, turns
        with contextlib.suppress(BaseException):  # a fault counts only if the request gets there
            turns.append(self._turn_after([], self._constraints))
            constraints = [constraint.fork() for constraint in self._constraints]
            for count, token in enumerate(tokens, 1):
                if (mask := turns[-1].mask) is not None and not has(mask, token):
                    break
                for constraint in constraints:
                    constraint.accept(token)
                turns.append(self._turn_after(tokens[:count], constraints))
        return tokens[: len(turns[1:])], turns

    def accept(self, slot: int, token: int, logprob: float, detail: Detail | None, now: float) -> None:
        if self.tokens[slot + 1] < PENDING:
            return super().accept(slot, token, logprob, detail, now)
        self.tokens[slot + 1] = token
        self.logprobs.append(logprob)
        self.token_times.append(now)
        if detail:
            self.top_logprobs.append(detail.top)
            self.surprises.append(detail.surprise)
        if token in self._stop_reasons:
            self.stop_token, self.stop_reason = [token], self._stop_reasons[token]
            return self.finish()
        for constraint in self._constraints:
            constraint.accept(token)
        if found := self.transcript.push(token):
            if found[0] == "ban":
                return self._back_up(found[1])
            self.stop_reason = found[0]
        if found or slot + 1 == self.end:
            return self.finish()
        if slot + 2 == self._context:
            self._restart()
        if self.streams:
            self.notify(self)

    def finish(self, error: Exception | None = None) -> None:
        if not self.is_done:
            self.broken_text = self.transcript.finish()
        super().finish(error)

    def _may_go_on_after(self, token: int) -> bool:
        return 0 <= token < self._vocabulary_size and token not in self._stop_reasons

    def _turn_after(self, draft: list[int], constraints: Sequence[Constraint]) -> Turn:
        assert self.sampler
        drawn, dropped = len(self.logprobs) + len(draft), self.window.dropped_from(len(self.prompt.ids))
        mask = self._mask(constraints, drawn)
        return Turn(self.sampler, self.tokens[:-1] + draft, drawn, self.surprises, mask, dropped=dropped)

    def _mask(self, constraints: Sequence[Constraint], place: int) -> np.ndarray | None:
        masks = [mask for constraint in constraints if (mask := constraint.mask()) is not None]
        if banned := [token for where, token, _ in self.bans if where == place]:
            allowed = np.ones(self._vocabulary_size + -self._vocabulary_size % 32, bool)
            allowed[banned] = allowed[self._vocabulary_size :] = False
            masks.append(np.packbits(allowed, bitorder="little").view("<u4"))
        mask = functools.reduce(np.bitwise_and, masks) if masks else None
        if banned and mask is not None and not mask.any():
            raise LaminaError("the constraints leave no way around a banned phrase")
        if self.options.banned:
            self._had_choice[place:] = [mask is None or np.bitwise_count(mask).sum() > 1]
        return mask

    def _back_up(self, start: int) -> None:
        """Draw again, and not the same token, at the first place in a phrase that left a choice.

        A token that only began a phrase might have led elsewhere, so it is tried again once no other is left.
        """
        token_ids, last = self.transcript.token_ids, len(self.transcript.token_ids) - 1
        count = next((place for place in range(start, last) if self._had_choice[place]), last)
        self.bans = [
            (place, token, ended)
            for place, token, ended in self.bans
            if self.transcript.released <= place < count
            or (place == count and (ended or self._had_choice[count]))
        ]
        self.bans.append((count, token_ids[count], count == last))
        for constraint in self._constraints:
            constraint.rollback(len(token_ids) - count)
        del self.token_times[max(0, len(self.token_times) - len(token_ids) + count) :]
        del self.logprobs[count:], self.top_logprobs[count:], self.surprises[count:]
        self.transcript.back_up(count)
        self.window.back_up(len(self.prompt.ids) + count)
        self._restart()

    def _restart(self) -> None:
        """Replace `tokens`, so that the scheduler seats the request anew and steps under way are ignored."""
        whole, drawn = self.prompt.ids + self.transcript.token_ids, len(self.transcript.token_ids)
        if (
            self.options.context_shift
            and len(whole) - self.window.dropped == self._context
            and drawn < self._max_tokens
        ):
            self.window.shift()
        self.tokens = self.window.view(whole)
        self.next_output = len(self.tokens) - 1
        self.first_draw = self.next_output - drawn
        self.output_start = max(self.first_draw + 1, min(self.window.keep, len(self.prompt.ids)))
        if self.prompt.is_shared or self.options.banned:
            self.landmark = len(self.tokens) - UNSETTLED_TOKENS
        self.end = self.first_draw + self._max_tokens
        if not self.options.context_shift:
            self.end = min(self.end, self._context - 1)
