"""A look inside an engine, and a hand on its steps."""

import dataclasses
import threading
import time

import numpy as np

from lamina.runtime.generation import Generation
from lamina.runtime.programs import Programs
from runtime.processes import HANG_SECONDS
from tiny import IM_END


def assert_drains(llm):
    """Every page and row comes back, exactly once."""
    deadline = time.monotonic() + HANG_SECONDS
    while llm._engine.call(lambda: llm._engine.schedulers[0].load):
        assert time.monotonic() < deadline
    scheduler = llm._engine.schedulers[0]
    for pool, room in zip(scheduler.pools.all, llm.budget.rooms, strict=True):
        assert sorted([*pool.free, *pool.idle]) == list(range(room.pages))
        assert not any(pool.holders)
    assert sorted(scheduler.free_rows) == list(range(llm.budget.max_sequences))


def limit_steps(llm, tokens, monkeypatch):
    budget = dataclasses.replace(llm.budget, step_tokens=tokens)
    monkeypatch.setattr(llm._engine.schedulers[0], "budget", budget)


def random_ids(size, seed=0):
    return np.random.default_rng([size, seed]).integers(128, size=size).tolist()


def script_reply(monkeypatch, text):
    """Narrows a tiny model's masks to the next byte of a text, which the request's own must allow."""
    tokens, own = [*text.encode(), IM_END], Generation._mask

    def mask(request, constraints, place):
        token, allowed = tokens[place], own(request, constraints, place)
        only = np.zeros(-(-request._vocabulary_size // 32), np.uint32)
        only[token // 32] = 1 << token % 32
        return only if allowed is None else only & allowed

    monkeypatch.setattr(Generation, "_mask", mask)


class Steps:
    """Counts the steps, and calls `action` on the engine's thread once step number `at` has started."""

    def __init__(self, monkeypatch, at=None, action=None):
        self.count, self.rows, self.reached, run = 0, 0, threading.Event(), Programs.run

        def counted(programs, plans, *rest):
            outputs = run(programs, plans, *rest)
            self.count, self.rows = self.count + 1, self.rows + len(plans[0].tokens)
            if self.count == at:
                self.reached.set()
                action()
            return outputs

        monkeypatch.setattr(Programs, "run", counted)
