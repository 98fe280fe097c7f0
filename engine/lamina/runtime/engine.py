"""The thread that runs steps. No interrupt reaches it, so none can come between donating and rebinding."""

import collections
import ctypes
import dataclasses
import gc
import math
import queue
import random
import sys
import threading
import time
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from lamina.errors import LaminaError
from lamina.loading.settings import file_error
from lamina.models.decoder import Decoder
from lamina.models.sharding import spans_processes
from lamina.runtime.batch import MicroBatch, Run, bucket
from lamina.runtime.budget import Budget
from lamina.runtime.forks import refuse_forked_child
from lamina.runtime.programs import Programs, Work
from lamina.runtime.request import Request
from lamina.runtime.sampling import Sampling
from lamina.runtime.scheduler import Scheduler, Seat
from lamina.runtime.step import Outputs

Plan = list[tuple[Seat, int]]


class Flight(NamedTuple):
    """A step that has started and has not been read."""

    runs: list[list[tuple[Request, Run]]]  # for each replica
    outputs: Outputs


class Engine:
    """Processes that share a mesh must run the same steps. So their engines go in lockstep: each takes one
    call at a time, when it is idle, and runs it to its end, cancelled or not."""

    def __init__(self, weights: Decoder, budget: Budget, name: str) -> None:
        self.name, self.closed, self._budget = name, False, budget
        self._programs = Programs(weights, budget.pages, budget.step_outputs)
        self.schedulers = [Scheduler(budget) for _ in range(self._programs.replicas)]
        self._lockstep = spans_processes(self._programs.mesh)
        self.seeds: random.Random = random.SystemRandom()
        if self._lockstep:
            self.seeds = random.Random(int(multihost_utils.broadcast_one_to_all(self.seeds.getrandbits(31))))
        self._flights: collections.deque[Flight] = collections.deque()
        # A queue and no lock, as the garbage collector may call `close` on any thread at any moment.
        self._inbox: queue.SimpleQueue[list[Request] | None] = queue.SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="lamina-engine", daemon=True)
        self._thread.start()

    @property
    def weights(self) -> Decoder:
        refuse_forked_child()
        if self.closed:
            raise self._closed_error()
        return self._programs.weights

    def submit(self, requests: list[Request]) -> None:
        refuse_forked_child()
        self._inbox.put(requests)
        if self.closed:  # checked afterwards: until then, the thread is sure to see the requests
            raise self._closed_error()

    def cancel(self, requests: list[Request]) -> None:
        for request in [] if self._lockstep else requests:
            request.cancelled = True

    def close(self) -> None:
        self.closed = True
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _closed_error(self) -> LaminaError:
        return file_error(self.name, "the model has been closed")

    def _serve(self) -> None:
        with jax.default_device(None if self._programs.mesh else self._programs.devices[0]):
            while not self._stopping:
                try:
                    self._turn()
                except Exception as error:
                    self._programs.reset()  # the cache may have been donated
                    self._fail([seat.request for one in self.schedulers for seat in one.running], error)
        while not self._inbox.empty():
            self._receive()
        self._fail([request for one in self.schedulers for request in one.requests], self._closed_error())
        self._programs.wait()
        del self._programs
        _return_memory()

    def _turn(self) -> None:
        """Start a step, then read the one before it, so that the device does not wait for the host."""
        while not self._lockstep and not self._inbox.empty():
            self._receive()
        if self._stopping:
            return
        plans = [scheduler.plan() for scheduler in self.schedulers]
        if any(plans):
            self._start(plans)
        elif not self._flights:
            self._receive()
        while len(self._flights) > any(plans):
            self._land()

    def _receive(self) -> None:
        requests = self._inbox.get()
        self._stopping |= requests is None
        for request in requests or []:
            min(self.schedulers, key=lambda scheduler: scheduler.load).waiting.append(request)

    def _fail(self, requests: list[Request], error: Exception) -> None:
        in_flight = [request for flight in self._flights for runs in flight.runs for request, _ in runs]
        self._flights.clear()
        for request in [*in_flight, *requests]:
            request.fail(error)

    def _start(self, plans: list[Plan]) -> None:
        size = bucket(max(sum(count for _, count in plan) for plan in plans))
        wanted = max(sum(_outputs(seat, count) for seat, count in plan) for plan in plans)
        output_sizes = 1, bucket(self._budget.max_sequences), self._budget.step_outputs
        output_size = min(size, next(n for n in output_sizes if n >= wanted))
        if self._flights and not self._programs.is_compiled(size, output_size):
            self._land()  # a token that is ready must not wait for the compiler
        runs = [[(seat.request, _run(seat, count)) for seat, count in plan] for plan in plans]
        tables = (scheduler.page_table for scheduler in self.schedulers)
        work = [_work(one, table, size, output_size) for one, table in zip(runs, tables, strict=True)]
        self._flights.append(Flight(runs, self._programs.run(work)))
        for plan in plans:
            row = 0
            for seat, count in plan:
                outputs, request = _outputs(seat, count), seat.request
                if outputs and request.logits is None:
                    request.tokens.append(self._programs.stand_in(row))
                request.logit_rows = seat.written = seat.written + count
                row += outputs

    def _land(self) -> None:
        flight = self._flights[0]
        tokens, logprobs = (np.asarray(array).tolist() for array in flight.outputs[:2])
        for replica, runs in enumerate(flight.runs):
            end = 0
            for request, run in runs:
                start, end = end, end + run.outputs
                if request.is_over:  # it stopped in the step before, when this one had already started
                    continue
                if not all(map(math.isfinite, logprobs[replica][start:end])):
                    request.fail(file_error(self.name, NOT_FINITE))
                elif request.logits is not None:
                    request.accept_logits(run.start, _on_host(flight.outputs.logits)[replica, start:end])
                elif run.outputs:
                    request.accept(tokens[replica][start], logprobs[replica][start])
        self._flights.popleft()


NOT_FINITE = (
    "the logits are not finite: either a weight is NaN or infinite, which `lamina inspect --check` finds, "
    'or a key or value overflowed the float16 cache, which precision="exact" avoids'
)


def _return_memory() -> None:
    """To the system, now. What this misses is still reused or freed by the next load."""
    time.sleep(0.02)  # XLA holds a step's buffers a moment past its end, and offers nothing to wait on
    gc.collect(0)  # JAX lets go of the weights' host memory only at a collection, however small
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # or glibc keeps the cache's


def _on_host(array: jax.Array) -> np.ndarray:
    return np.asarray(
        array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True)
    )


def _outputs(seat: Seat, count: int) -> int:
    return count if seat.request.logits is not None else int(seat.written + count == len(seat.request.tokens))


def _run(seat: Seat, count: int) -> Run:
    return Run(
        seat.row,
        seat.written,
        seat.request.tokens[seat.written : seat.written + count],
        _outputs(seat, count),
    )


def _work(runs: list[tuple[Request, Run]], page_table: np.ndarray, size: int, output_size: int) -> Work:
    batch = MicroBatch.pack([run for _, run in runs], page_table, size, output_size)
    sampling, keys = _sampling([request for request, run in runs for _ in range(run.outputs)], output_size)
    return dataclasses.replace(batch, sampling=sampling), keys


def _sampling(owners: list[Request], size: int) -> tuple[Sampling, np.ndarray]:
    """The settings and the key of each output. Padding is greedy."""
    (temperature, top_p), (top_k, draws) = np.zeros((2, size), np.float32), np.zeros((2, size), np.int32)
    keys, top_p[:] = np.zeros((size, 2), np.uint32), 1
    for row, request in enumerate(owners):
        if (options := request.options).temperature:
            temperature[row], top_k[row], top_p[row] = options.temperature, options.top_k, options.top_p
            draws[row], keys[row] = request.draws, request.key
    targets, min_p = np.full(size, -1, np.int32), np.zeros(size, np.float32)
    return Sampling(temperature, top_k, top_p, draws, targets, min_p), keys
