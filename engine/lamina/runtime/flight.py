"""One step, from the scheduler's plans to each request's results."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lamina.errors import LaminaError
from lamina.runtime.batch import MicroBatch, Run
from lamina.runtime.budget import Budget
from lamina.runtime.programs import Programs, Redraw, Work, on_host
from lamina.runtime.request import GREEDY, PENDING, Detail
from lamina.runtime.sampling import NO_TOKEN, ROW_SIZE, Sampler, Turn, full_sampling, plain_sampling
from lamina.runtime.scheduler import Plan, Scheduler
from lamina.runtime.step import Outputs

NOTHING_ALLOWED = "logit_bias and the constraints together allow no token"
NOT_FINITE = (
    "the logits are not finite: either a weight is NaN or infinite, which `lamina inspect --check` finds, "
    'or a key or value overflowed the float16 cache, which precision="exact" avoids'
)


class Flight:
    """`start`, then `redraw` once the step before has landed, then `land`."""

    outputs: Outputs

    def __init__(
        self,
        plans: list[Plan],
        schedulers: list[Scheduler],
        budget: Budget,
        sizes: tuple[int, int] | None = None,
    ) -> None:
        self.plans, self._schedulers, self._budget = plans, schedulers, budget
        self.sizes = sizes or budget.bucket_for(
            max(p.tokens for p in plans), max(len(p.slots) for p in plans)
        )
        pairs = zip(plans, schedulers, strict=True)
        self._work = [work_for(plan, scheduler.page_table, *self.sizes) for plan, scheduler in pairs]

    def start(self, programs: Programs) -> None:
        tables = [[seat.request.prompt.embeddings for seat in plan.seats] for plan in self.plans]
        embeddings = None
        if any(map(any, tables)):
            shape = self.sizes[0], self._budget.width
            embeddings = np.array(
                [embedded(p.runs, t, shape) for p, t in zip(self.plans, tables, strict=True)]
            )
        self.outputs = programs.run(self._work, embeddings)

    def redraw(self, programs: Programs, always: bool = False) -> None:
        """Samplers that need the host, such as a grammar's, are prepared while the device runs the step."""
        if always or any(seat.request.sampler for plan in self.plans for seat in plan.seats):
            work = [_redraw(plan, self.sizes[1], self._budget) for plan in self.plans]
            self.outputs = programs.redraw(self.outputs, work)

    def land(self, name: str) -> None:
        tokens, logprobs = (np.asarray(array).tolist() for array in self.outputs[:2])
        details = self.outputs.details and [np.asarray(array) for array in self.outputs.details]
        logits, now = None, time.perf_counter()
        for replica, plan in enumerate(self.plans):
            results = zip(plan.owners, plan.slots, tokens[replica], logprobs[replica], strict=False)
            for output, (seat, slot, token, logprob) in enumerate(results):
                request = seat.request
                if request.is_over or seat.tokens is not request.tokens:  # since this step started
                    continue
                if not math.isfinite(logprob):
                    request.finish(
                        LaminaError(NOTHING_ALLOWED if token == NO_TOKEN else f"{name}: {NOT_FINITE}")
                    )
                    continue
                if request.logits is not None:
                    logits = on_host(self.outputs.logits) if logits is None else logits
                    request.logits[slot] = logits[replica, output]
                detail = _detail(request.sampler, details, (replica, output)) if request.sampler else None
                try:
                    request.accept(slot, token, logprob, detail, now)
                except LaminaError as error:
                    request.finish(error)
                if seat.tokens is not request.tokens:
                    self._schedulers[replica].reseat(seat)


def embedded(
    runs: Sequence[Run], tables: Sequence[Mapping[int, np.ndarray]], shape: tuple[int, int]
) -> np.ndarray:
    """The input embeddings of a step. Each run has a table of its own."""
    rows = np.zeros(shape, np.float32)
    inputs = ((token, table) for run, table in zip(runs, tables, strict=True) for token in run.tokens)
    for row, (token, table) in enumerate(inputs):
        if token < 0:
            rows[row] = table[token]
    return rows


def work_for(plan: Plan, page_table: np.ndarray, size: int, output_size: int) -> Work:
    requests, padding = [seat.request for seat in plan.owners], output_size - len(plan.slots)
    settings = b"".join([request.settings for request in requests]) + GREEDY * padding
    draws = [slot - request.first_draw for request, slot in zip(requests, plan.slots, strict=True)]
    following = [seat.tokens[slot + 1] for seat, slot in zip(plan.owners, plan.slots, strict=True)]
    targets = [-1 if token >= PENDING else max(token, 0) for token in following]
    sampling, keys = plain_sampling(
        np.frombuffer(settings, np.int32).reshape(output_size, ROW_SIZE),
        np.array(draws + [0] * padding, np.int32),
        np.array(targets + [0] * padding, np.int32),
    )
    return MicroBatch.pack(plan.runs, page_table, size, output_size, sampling), keys


def _redraw(plan: Plan, size: int, budget: Budget) -> Redraw:
    turns: list[Turn] = []
    chosen = np.zeros(size, np.int32)
    for output, (seat, slot) in enumerate(zip(plan.owners, plan.slots, strict=True)):
        request = seat.request
        if request.sampler and not request.is_over and seat.tokens is request.tokens:
            try:
                turn = request.turn(slot)
                turns += [Turn(turn.sampler, (), 0, (), target=0)] * (output - len(turns)) + [turn]
                chosen[output] = 1
            except LaminaError as error:
                request.finish(error)
    sampling, keys = full_sampling(turns, size, budget.vocabulary_size, budget.context)
    return Redraw(sampling, keys, chosen, np.int32(len(turns)))


def _detail(sampler: Sampler, details: Any, place: tuple[int, int]) -> Detail:
    (tokens, logprobs, surprises), count = details, sampler.options.top_logprobs
    top = zip(tokens[place][:count].tolist(), logprobs[place][:count].tolist(), strict=True)
    return Detail(list(top), float(surprises[place]))
