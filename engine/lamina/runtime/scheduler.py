"""Which tokens go in the next step, and which pages hold them. It knows no tensor."""

import collections
import dataclasses

import numpy as np

from lamina.runtime.budget import Budget
from lamina.runtime.request import Request


@dataclasses.dataclass(eq=False)
class Seat:
    """A running request, with its row of the page table."""

    request: Request
    row: int
    pages: int = 0
    written: int = 0  # tokens whose keys and values are in the cache


class Scheduler:
    """First come, first served. When pages run out, the newest request gives its own back and starts again
    later, which cannot change its result."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.page_size = budget, budget.page_size
        self.page_table = np.zeros((budget.max_sequences, -(-budget.context // self.page_size)), np.int32)
        self.free_pages = list(reversed(range(budget.pages)))
        self.free_rows = list(reversed(range(budget.max_sequences)))
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Seat] = []

    @property
    def requests(self) -> list[Request]:
        return [*(seat.request for seat in self.running), *self.waiting]

    @property
    def load(self) -> int:
        return len(self.running) + len(self.waiting)

    def plan(self) -> list[tuple[Seat, int]]:
        """The seats in the next step, each with its count of tokens. Empty only when there is no work."""
        for seat in [seat for seat in self.running if not seat.request.needs_steps]:
            self._release(seat)
        plan: list[tuple[Seat, int]] = []
        tokens, outputs = self.budget.step_tokens, self.budget.step_outputs
        while tokens and outputs and (len(plan) < len(self.running) or self._admit()):
            seat = self.running[len(plan)]
            if self._grow(seat):
                all_logits = seat.request.logits is not None
                count = min(
                    tokens, outputs if all_logits else tokens, len(seat.request.tokens) - seat.written
                )
                plan.append((seat, count))
                tokens, outputs = tokens - count, outputs - (count if all_logits else 1)
            else:
                self.waiting.appendleft(self.running[-1].request)
                self._release(self.running[-1])
        return plan

    def _pages_for(self, request: Request) -> int:
        return -(-len(request.tokens) // self.page_size)

    def _admit(self) -> bool:
        while self.waiting and not self.waiting[0].needs_steps:
            self.waiting.popleft()
        if not (self.waiting and self.free_rows):
            return False
        # A spare page for each running request, so that the new one is not pushed out at once.
        if self._pages_for(self.waiting[0]) + len(self.running) > len(self.free_pages):
            return False
        self.running.append(Seat(self.waiting.popleft(), self.free_rows.pop()))
        return True

    def _grow(self, seat: Seat) -> bool:
        while seat.pages < self._pages_for(seat.request):
            if not self.free_pages:
                return False
            self.page_table[seat.row, seat.pages] = self.free_pages.pop()
            seat.pages += 1
        return True

    def _release(self, seat: Seat) -> None:
        self.free_pages += reversed(self.page_table[seat.row, : seat.pages].tolist())
        self.free_rows.append(seat.row)
        self.running.remove(seat)
