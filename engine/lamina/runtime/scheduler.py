"""Which tokens go in the next step, and which pages hold them. It knows no tensor."""

import collections
import time
from typing import Any

import numpy as np

from lamina.errors import LaminaError
from lamina.runtime.batch import Run
from lamina.runtime.budget import Budget
from lamina.runtime.pages import Chain, Memory, PagePool
from lamina.runtime.plan import Plan
from lamina.runtime.prefixes import PageKeys
from lamina.runtime.request import PENDING, Request
from lamina.runtime.selection import Selection

HELD_BY_SEQUENCES = "the cache is taken up by llm.sequences; remove some, or load with more cache_bytes"


class Seat:
    """A request's place in the queue or in the page table, for as long as it keeps its list of tokens."""

    def __init__(self, request: Request, page_size: int) -> None:
        self.request, self.tokens = request, request.tokens
        self.keys = PageKeys(request.prompt.scope + request.prompt.adapters.digest, request.tokens, page_size)
        self.chain, self.row = Chain(), -1


class Scheduler:
    """Decodes go first, and prompts fill the rest of a step in the order that they came.

    When pages run out, the newest request gives its own back and waits, which cannot change its result.
    """

    def __init__(self, budget: Budget, memory: Memory) -> None:
        self.budget, self.pool = budget, PagePool(budget, memory)
        self.page_table = np.zeros(budget.table_shape, np.int32)
        self.free_rows = list(reversed(range(budget.max_sequences)))
        self.waiting: collections.deque[Seat] = collections.deque()
        self.running: list[Seat] = []
        self._adapted: dict[int, Selection] = {}  # by row, for the running requests that use adapters

    @property
    def load(self) -> int:
        return len(self.running) + len(self.waiting)

    def add(self, request: Request) -> None:
        self.waiting.append(Seat(request, self.pool.page_size))

    def reseat(self, seat: Seat) -> None:
        """For a request that has replaced its tokens. It gets back what it can through the prefix cache."""
        if seat.row >= 0:
            self._release(seat)
        self.waiting.appendleft(Seat(seat.request, self.pool.page_size))

    def make_room(self, chain: Chain, start: int, stop: int) -> None:
        """Let a chain that is no request's write these slots, ahead of all requests."""
        while not self.pool.own(chain, start, stop):
            if not self.running:
                raise LaminaError(HELD_BY_SEQUENCES)
            self._preempt()

    def fill(self, taken: Any, length: int) -> Chain:
        """A new chain that holds what `Decoder.take_slots` gave."""
        if length > self.budget.context:
            raise LaminaError(
                f"the saved state has {length} tokens, but the context holds {self.budget.context}"
            )
        self.make_room(chain := Chain(written=length), 0, length)
        self.pool.memory.put(self.pool.slots(chain, 0, length), taken)
        return chain

    def release_ended(self) -> None:
        for seat in [s for s in self.running if s.request.is_over or s.request.next_output >= s.request.end]:
            self._release(seat)

    def plan(self) -> Plan:
        """Empty only when there is no work. The step must start before the pool is used again."""
        plan = Plan()
        self.release_ended()
        self.pool.unwritten.clear()
        seated, prefilling = len(self.running), self._add_decodes(plan)
        for seat in prefilling:
            self._add_chunk(plan, seat)
        if len(self.running) == seated or not self.running:
            self._admit(plan)
        if self._adapted:
            plan.adapters = {row: self._adapted[row] for row in self._adapted.keys() & plan.sequences}
        return plan

    def _add_decodes(self, plan: Plan) -> list[Seat]:
        """Returns the other seats. This is the hot loop, so it is `_add_chunk` written out for one token."""
        others = []
        for seat in self.running:  # which preempting shortens from its end
            request, chain, tokens = seat.request, seat.chain, seat.tokens
            slot = chain.written
            if slot >= chain.writable and not self._grow(seat):
                break
            if slot + 1 < len(tokens) or request.extension or tokens[slot] < 0:
                others.append(seat)
                continue
            row = len(plan.tokens)
            plan.tokens.append(tokens[slot])
            plan.sequences.append(seat.row)
            plan.slots.append(slot)
            plan.owners.append(seat)
            plan.settings.append(request.settings)
            plan.draws.append(slot - request.first_draw)
            tokens.append(PENDING + row)
            request.next_output = chain.written = slot + 1
        count = len(plan.tokens)
        plan.positions, plan.outputs, plan.targets = plan.slots.copy(), list(range(count)), [-1] * count
        return others

    def _add_chunk(self, plan: Plan, seat: Seat) -> None:
        request, chain, tokens, start = seat.request, seat.chain, seat.tokens, seat.chain.written
        if not self._has_room(plan):
            return
        stop = min(
            len(tokens),
            request.end,
            start + self.budget.step_tokens - len(plan.tokens),
            request.next_output + self.budget.step_outputs - len(plan.outputs),
        )
        if extension := request.extension:
            stop, moves = min(stop, extension.boundary_after(start)), extension.moves_before(start)
            moved = self.pool.slots(chain, start - len(moves), start)
            self.pool.memory.move(moved, moved, moves)
        outputs = range(request.next_output, stop)
        run = Run(
            seat.row, start, tokens[start:stop], len(outputs), extension.shift(start) if extension else 0
        )
        plan.add_inputs(run, request.prompt.embeddings)
        plan.owners += [seat] * len(outputs)
        plan.settings += [request.settings] * len(outputs)
        plan.draws += [slot - request.first_draw for slot in outputs]
        plan.targets += [max(tokens[slot + 1], 0) if slot + 1 < len(tokens) else -1 for slot in outputs]
        chain.written, request.next_output = stop, max(stop, request.next_output)
        self._publish(seat, start)
        self.pool.unwritten.update(chain.pages[start // self.pool.page_size : self.pool.page_count(stop)])
        if stop == len(tokens):
            tokens.append(PENDING + len(plan.outputs) - 1)

    def _has_room(self, plan: Plan) -> bool:
        return len(plan.tokens) < self.budget.step_tokens and len(plan.outputs) < self.budget.step_outputs

    def _admit(self, plan: Plan) -> None:
        deferred: list[Seat] = []
        try:
            self._seat_waiting(plan, deferred)
        finally:  # if a copy fails on the device, no request may be left in neither list
            self.waiting.extendleft(reversed(deferred))

    def _seat_waiting(self, plan: Plan, deferred: list[Seat]) -> None:
        while self.waiting and len(deferred) < len(self.free_rows) and self._has_room(plan):
            seat = self.waiting.popleft()
            request, slots = seat.request, min(len(seat.tokens), seat.request.end)
            if request.is_over or seat.tokens is not request.tokens:
                continue
            match = self.pool.match([] if request.extension else seat.keys.up_to(request.next_output))
            if self.pool.must_wait(match):
                deferred.append(seat)
            # A spare page for each running request, so that the new one is not pushed out at once.
            elif self.pool.cost(match, slots) + len(self.running) <= self.pool.available:
                self.running.append(seat)
                seat.chain, seat.row = self.pool.adopt(match), self.free_rows.pop()
                self.pool.reserve(seat.chain, slots)
                self.page_table[seat.row, : len(seat.chain.pages)] = seat.chain.pages
                if request.prompt.adapters:
                    self._adapted[seat.row] = request.prompt.adapters
                if not request.started_at:
                    request.started_at, request.reused_tokens = time.perf_counter(), match.length
                self._add_chunk(plan, seat)
            elif self.running:
                deferred.append(seat)
                break
            else:
                request.finish(LaminaError(HELD_BY_SEQUENCES))

    def _grow(self, seat: Seat) -> bool:
        """Make room for one more token. False if it was this seat that had to go."""
        while not self.pool.reserve(seat.chain, seat.chain.written + 1):
            self._preempt()
            if seat.row < 0:
                return False
        self.page_table[seat.row, len(seat.chain.pages) - 1] = seat.chain.pages[-1]
        return True

    def _preempt(self) -> None:
        self.waiting.appendleft(self.running[-1])
        self._release(self.running[-1])

    def _publish(self, seat: Seat, start: int) -> None:
        known, first = seat.chain.written, start // self.pool.page_size
        while known and seat.tokens[known - 1] >= PENDING:
            known -= 1
        if not seat.request.extension:  # whose keys change as it grows
            self.pool.publish(seat.chain.pages[first:], seat.keys.up_to(known)[first:])

    def _release(self, seat: Seat) -> None:
        self._publish(seat, 0)
        self.pool.trim(seat.chain)
        self.free_rows.append(seat.row)
        self.running.remove(seat)
        self._adapted.pop(seat.row, None)
        seat.row = -1
