"""A look inside an engine, and a hand on its steps."""

import threading
import time

from lamina.runtime.programs import Programs
from runtime.processes import HANG_SECONDS


def assert_drains(llm):
    """Every page and row comes back, exactly once."""
    scheduler, deadline = llm._engine.schedulers[0], time.monotonic() + HANG_SECONDS
    while scheduler.running or scheduler.waiting:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert sorted(scheduler.free_pages) == list(range(llm.budget.pages))
    assert sorted(scheduler.free_rows) == list(range(llm.budget.max_sequences))


class Steps:
    """Counts the steps, and calls `action` on the engine's thread once step number `at` has started."""

    def __init__(self, monkeypatch, at=None, action=None):
        self.count, self.rows, self.reached, run = 0, 0, threading.Event(), Programs.run

        def counted(programs, work):
            outputs = run(programs, work)
            self.count, self.rows = self.count + 1, self.rows + int(work[0][0].live)
            if self.count == at:
                self.reached.set()
                action()
            return outputs

        monkeypatch.setattr(Programs, "run", counted)
