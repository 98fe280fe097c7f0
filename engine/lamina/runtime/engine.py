"""The thread that runs steps. No interrupt reaches it, so none can come between donating and rebinding."""

import collections
import ctypes
import dataclasses
import gc
import math
import queue
import sys
import threading
import time
from typing import NamedTuple

import jax
import numpy as np

from lamina.errors import LaminaError
from lamina.loading.settings import file_error
from lamina.models.decoder import Decoder
from lamina.runtime.batch import MicroBatch, Run, bucket
from lamina.runtime.budget import Budget
from lamina.runtime.forks import refuse_forked_child
from lamina.runtime.programs import Programs
from lamina.runtime.request import Request
from lamina.runtime.sampling import Sampling
from lamina.runtime.scheduler import Scheduler, Seat
from lamina.runtime.step import Outputs

STEP_TOKENS = 256  # more would not be faster, and would hold running decodes up for longer


class Flight(NamedTuple):
    """A step that has started and has not been read."""

    requests: list[Request]
    runs: list[Run]
    outputs: Outputs


class Engine:
    def __init__(self, weights: Decoder, budget: Budget, name: str) -> None:
        self.name, self.closed = name, False
        self._sequence_bucket = bucket(budget.max_sequences)
        step_tokens = max(STEP_TOKENS, self._sequence_bucket)
        self.scheduler = Scheduler(
            budget.pages, budget.page_size, budget.context, budget.max_sequences, step_tokens
        )
        self._programs = Programs(weights, budget.pages, step_tokens)
        self._flights: collections.deque[Flight] = collections.deque()
        # A queue and no lock, as the garbage collector may call `close` on any thread at any moment.
        self._inbox: queue.SimpleQueue[list[Request]] = queue.SimpleQueue()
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

    def close(self) -> None:
        self.closed = True
        self._inbox.put([])
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _closed_error(self) -> LaminaError:
        return file_error(self.name, "the model has been closed")

    def _serve(self) -> None:
        with jax.default_device(self._programs.device):
            while not self.closed:
                try:
                    self._turn()
                except Exception as error:
                    self._programs.reset()  # the cache may have been donated
                    self._fail([seat.request for seat in self.scheduler.running], error)
        self._receive()
        self._fail(self.scheduler.requests, self._closed_error())
        self._programs.wait()
        del self._programs
        _return_memory()

    def _turn(self) -> None:
        """Start a step, then read the one before it, so that the device does not wait for the host."""
        self._receive()
        if plan := self.scheduler.plan():
            self._start(plan)
        elif not self._flights:
            self.scheduler.waiting += self._inbox.get()
        while len(self._flights) > bool(plan):
            self._land()

    def _receive(self) -> None:
        while not self._inbox.empty():
            self.scheduler.waiting += self._inbox.get()

    def _fail(self, requests: list[Request], error: Exception) -> None:
        in_flight = [request for flight in self._flights for request in flight.requests]
        self._flights.clear()
        for request in [*in_flight, *requests]:
            request.fail(error)

    def _start(self, plan: list[tuple[Seat, int]]) -> None:
        requests = [seat.request for seat, _ in plan]
        size, wanted = bucket(sum(count for _, count in plan)), sum(_run(*entry).outputs for entry in plan)
        output_size = next(n for n in (1, min(size, self._sequence_bucket), size) if n >= wanted)
        if self._flights and not self._programs.is_compiled(size, output_size):
            self._land()  # a token that is ready must not wait for the compiler
        runs = [_run(*entry) for entry in plan]
        batch = MicroBatch.pack(runs, self.scheduler.page_table, size, output_size)
        owners = [request for request, run in zip(requests, runs, strict=True) for _ in range(run.outputs)]
        sampling, keys = _sampling(owners, output_size)
        outputs = self._programs.run(dataclasses.replace(batch, sampling=sampling), keys)
        self._flights.append(Flight(requests, runs, outputs))
        for seat, count in plan:
            seat.written += count
        for row, request in enumerate(owners):
            if request.logits is None:
                request.tokens.append(self._programs.stand_in(row))
        for seat, _ in plan:
            seat.request.logit_rows = seat.written

    def _land(self) -> None:
        requests, runs, outputs = self._flights[0]
        tokens, logprobs, end = np.asarray(outputs.tokens).tolist(), np.asarray(outputs.logprobs).tolist(), 0
        for request, run in zip(requests, runs, strict=True):
            start, end = end, end + run.outputs
            if request.is_over:  # it stopped in the step before, when this one had already started
                continue
            if not all(map(math.isfinite, logprobs[start:end])):
                request.fail(file_error(self.name, NOT_FINITE))
            elif request.logits is not None:
                request.logits[run.start : run.start + run.outputs] = np.asarray(outputs.logits)[start:end]
                if run.start + run.outputs == len(request.tokens):
                    request.finish("length")
            elif run.outputs:
                request.accept(tokens[start], logprobs[start])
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


def _run(seat: Seat, count: int) -> Run:
    request, end = seat.request, seat.written + count
    outputs = count if request.logits is not None else int(end == len(request.tokens))
    return Run(seat.row, seat.written, request.tokens[seat.written : end], outputs)


def _sampling(owners: list[Request], size: int) -> tuple[Sampling, np.ndarray]:
    """The settings and the key of each output. Padding is greedy."""
    (temperature, top_p), (top_k, draws) = np.zeros((2, size), np.float32), np.zeros((2, size), np.int32)
    keys, top_p[:] = np.zeros((size, 2), np.uint32), 1
    for row, request in enumerate(owners):
        if (options := request.options).temperature:
            temperature[row], top_k[row], top_p[row] = options.temperature, options.top_k, options.top_p
            draws[row], keys[row] = request.draws, request.key
    return Sampling(temperature, top_k, top_p, draws), keys
