"""The thread that runs steps. No interrupt reaches it, so none can come between donating and rebinding."""

import collections
import ctypes
import functools
import gc
import queue
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.experimental import multihost_utils

from lamina.errors import LaminaError
from lamina.loading.settings import file_error
from lamina.models.decoder import Decoder
from lamina.models.sharding import spans_processes
from lamina.models.stores import STATE
from lamina.results import Activity, Completion
from lamina.runtime.budget import ENGINES, Budget
from lamina.runtime.flight import Flight, as_exception
from lamina.runtime.forks import refuse_forked_child
from lamina.runtime.memory import ReplicaMemory
from lamina.runtime.plan import Plan
from lamina.runtime.prefixes import PageKeys
from lamina.runtime.programs import Programs
from lamina.runtime.request import Request
from lamina.runtime.scheduler import Scheduler, Seat
from lamina.runtime.speculation.drafter import Drafter
from lamina.runtime.speculation.speculator import Speculator

ENCODER = "it is an encoder, which gives no logits; use embed or rerank"
RERANKER = "it is a reranker, which gives no logits; use rerank"
CANNOT_SHIFT = "changes the positions of cached tokens, which a recurrent state or learned positions rule out"


class Errand(NamedTuple):
    function: Callable[[], Any]
    reply: queue.SimpleQueue[tuple[Any, Exception | None]]


class Engine:
    """Processes that share a mesh must run the same steps. So their engines go in lockstep: each takes one
    call at a time, when it is idle, and runs it to its end, cancelled or not."""

    def __init__(
        self,
        weights: Decoder,
        budget: Budget,
        name: str,
        drafter: Drafter | None = None,
        draft_length: int | None = None,
    ) -> None:
        self.name, self.closed, self.budget, self.drafter = name, False, budget, drafter
        self.can_shift = weights.can_shift and STATE not in weights.cache_groups
        self._without_logits = ENCODER if not weights.causal else RERANKER if weights.head else None
        self.programs = Programs(weights, budget)
        self.replicas = self.programs.replicas
        self.lockstep = spans_processes(self.programs.compiler.mesh)
        self._speculator = None
        if drafter is not None and not self._without_logits:
            self._speculator = Speculator(drafter, self.programs, budget, draft_length, self.lockstep)
        self._start_afresh()
        self.seeds: random.Random = random.SystemRandom()
        if self.lockstep:
            self.seeds = random.Random(int(multihost_utils.broadcast_one_to_all(self.seeds.getrandbits(31))))
        self._flights: collections.deque[Flight] = collections.deque()
        # A queue and no lock, as the garbage collector may call `close` on any thread at any moment.
        self._inbox: queue.SimpleQueue[list[Request] | Errand | None] = queue.SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="lamina-engine", daemon=True)
        self._thread.start()
        if weights.backend.cpu and not weights.sharding:
            ENGINES.add(self)

    @property
    def weights(self) -> Decoder:
        self._check_open()
        return self.programs.compiler.weights.alone

    @property
    def untouched_bytes(self) -> int:
        """The most memory that its cache may yet take."""
        schedulers = getattr(self, "schedulers", ())  # which closing deletes
        pools = (pair for one in schedulers for pair in zip(one.pools.all, self.budget.rooms, strict=True))
        return sum(len(pool.free) * room.page_bytes for pool, room in pools)

    def check_logits(self) -> None:
        if self._without_logits:
            raise file_error(self.name, self._without_logits)

    def check_shift(self, what: str) -> None:
        if not self.can_shift:
            raise file_error(self.name, f"{what} {CANNOT_SHIFT}")

    def submit(self, requests: list[Request]) -> None:
        self._send(requests)

    def cancel(self, request: Request) -> None:
        if not self.lockstep:
            request.is_over = True

    def call[Result](self, function: Callable[[], Result]) -> Result:
        """Run a function on the engine's thread, while no step is under way."""
        self._send(errand := Errand(function, queue.SimpleQueue()))
        result, error = errand.reply.get()
        if error:
            raise error
        return result

    def activity(self) -> Activity:
        """For any thread, so the queue is copied before it is walked."""
        self._check_open()
        schedulers = self.schedulers
        pools = [pool for scheduler in schedulers for pool in scheduler.pools.all]
        pages = sum(len(pool.holders) for pool in pools)
        return Activity(
            running=sum(len(scheduler.running) for scheduler in schedulers),
            waiting=sum(not seat.request.is_over for one in schedulers for seat in one.waiting.copy()),
            held_pages=pages - sum(pool.available for pool in pools),
            pages=pages,
        )

    def warm_up(self, tokens: int, outputs: int) -> None:
        """Compile, by running with nothing to do, every program that a step of these sizes may need."""
        if self._without_logits:
            return
        flight = Flight([Plan() for _ in self.schedulers], self.schedulers, self.budget, (tokens, outputs))
        flight.start(self.programs)
        if self.programs.kept:
            self.programs.drop_unnamed()
            flight.plans[0].adapters[0] = self.programs.kept
            flight.start(self.programs)
        flight.redraw(self.programs, always=True)
        if self._speculator and tokens == 1:
            self._speculator.drafter.warm_up()
        pools = self.schedulers[0].pools
        for memory in (pool.memory for pool in pools.all):
            memory.write(0, memory.to_host(memory.read(0)))
        for pool in pools.paged if self.can_shift else ():
            pool.memory.move([-1], [-1], [0])
        self.programs.wait()

    def clear_prefix_cache(self, of: Completion | None = None) -> None:
        pools = [pool for scheduler in self.schedulers for pool in scheduler.pools.all]
        if of is None:
            for pool in pools:
                pool.forget()
            return
        for tokens in of.prompt_ids + of.token_ids, of.cached_ids:  # these differ after a shift
            keys = PageKeys(of.state.scope + of.state.adapters, tokens, self.budget.page_size)
            for pool in pools:
                pool.forget_along(keys.up_to(len(tokens)))

    def close(self) -> None:
        self.closed = True
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _send(self, message: list[Request] | Errand) -> None:
        refuse_forked_child()
        self._inbox.put(message)
        self._check_open()  # afterwards: until it is closed, the thread is sure to see the message

    def _check_open(self) -> None:
        refuse_forked_child()
        if self.closed:
            raise self._closed_error()

    def _closed_error(self) -> LaminaError:
        return file_error(self.name, "the model has been closed")

    def _start_afresh(self) -> None:
        groups, speculator = [room.group for room in self.budget.rooms], self._speculator
        self.schedulers = [
            Scheduler(
                self.budget,
                [ReplicaMemory(self.programs, replica, group) for group in groups],
                speculator.moved if speculator else None,
            )
            for replica in range(self.replicas)
        ]
        if speculator:
            speculator.start_afresh()

    def _serve(self) -> None:
        compiler = self.programs.compiler
        with jax.default_device(None if compiler.mesh else compiler.devices[0]):
            while not self._stopping:
                try:
                    self._turn()
                except BaseException as error:
                    self._recover(as_exception(error))
        self._fail_started(self._closed_error())
        while not self._inbox.empty():
            self._receive()
        for seat in (seat for scheduler in self.schedulers for seat in scheduler.waiting):
            seat.request.finish(self._closed_error())
        self.programs.wait()
        del self.programs, self.schedulers, compiler
        self.drafter = self._speculator = None
        _return_memory()

    def _turn(self) -> None:
        """Start a step, then read the one before it, so that the device does not wait for the host.

        Only a step with drafts waits for the one before it, and is read at once.
        """
        while not self.lockstep and not self._inbox.empty():
            self._receive()
        if self._stopping:
            return
        compiled = self.programs.compiler.seconds
        plans = [scheduler.plan() for scheduler in self.schedulers]
        if any(plan.tokens for plan in plans):
            self._flights.append(flight := Flight(plans, self.schedulers, self.budget))
            shelf = self.programs.shelf_for(plans, (seat.request.prompt.adapters for seat in self._seats()))
            if self._speculator:
                read = functools.partial(self._land, leave=1) if len(self._flights) > 1 else None
                self._speculator.extend(flight, read)
            if not self.programs.is_compiled(flight.sizes, shelf):
                self._land(leave=1)  # a token that is ready must not wait for the compiler
            flight.start(self.programs)
            self._land(leave=1)
            flight.redraw(self.programs)
            if compiling := self.programs.compiler.seconds - compiled:
                for request in {*self._started(), *(seat.request for seat in self._seats())}:
                    request.compiling += compiling
            if flight.trials:
                self._land()
        elif self._flights:
            self._land()
        else:
            self._receive()

    def _land(self, leave: int = 0) -> None:
        while len(self._flights) > leave:
            self._flights[0].land(self.name)
            flight = self._flights.popleft()
            if self._speculator:
                self._speculator.landed(flight)

    def _receive(self) -> None:
        message = self._inbox.get()
        if all(seat.request.is_over for seat in self._seats()):
            self.programs.drop_unnamed()
        if isinstance(message, Errand):
            return self._run(message)
        if message is None:
            self._stopping = True
            return self._release_ended()  # so that the drafter learns from them
        scheduler = self.schedulers[0]
        for request in message:
            if not request.follows:
                scheduler = min(self.schedulers, key=lambda scheduler: scheduler.load)
            scheduler.add(request)

    def _run(self, errand: Errand) -> None:
        try:
            self._land()
            self._check_open()
            self._release_ended()
            errand.reply.put((errand.function(), None))
        except BaseException as error:
            errand.reply.put((None, as_exception(error)))
            if not isinstance(error, LaminaError):
                raise

    def _release_ended(self) -> None:
        for scheduler in self.schedulers:
            scheduler.release_ended()

    def _seats(self) -> Iterator[Seat]:
        for scheduler in self.schedulers:
            yield from scheduler.running
            yield from scheduler.waiting

    def _started(self) -> list[Request]:
        in_flight = [seat for flight in self._flights for plan in flight.plans for seat in plan.owners]
        return [seat.request for seat in (*in_flight, *(s for one in self.schedulers for s in one.running))]

    def _fail_started(self, error: Exception) -> None:
        for request in self._started():
            request.finish(error)
        self._flights.clear()

    def _recover(self, error: Exception) -> None:
        """The cache may have been donated, so all that was in it is lost."""
        self._fail_started(error)
        self.programs.reset()
        earlier = self.schedulers
        self._start_afresh()
        for scheduler, before in zip(self.schedulers, earlier, strict=True):
            scheduler.waiting = before.waiting


def _return_memory() -> None:
    """To the system, now. What this misses is still reused or freed by the next load."""
    time.sleep(0.02)  # XLA holds a step's buffers a moment past its end, and offers nothing to wait on
    gc.collect(0)  # JAX lets go of the weights' host memory only at a collection, however small
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # or glibc keeps the cache's
