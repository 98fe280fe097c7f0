"""What the server keeps between requests."""

import asyncio
import collections
import contextlib
import dataclasses
import time
from collections.abc import Generator
from pathlib import Path

from lamina.options.server import ServerOptions
from lamina.results import Completion
from lamina.server.faults import Fault
from lamina.server.metrics import Metrics
lazy from lamina.llm import LLM


@dataclasses.dataclass
class Slot:
    """To llama.cpp's clients, a part of the cache. Here it only names the last completion made under it."""

    id: int
    requests: int = 0
    last: Completion | None = None

    @property
    def cached_tokens(self) -> int:
        return len(self.last.cached_ids) if self.last else 0


@dataclasses.dataclass
class Account:
    """What belongs to one API key."""

    slots: list[Slot]
    lora: tuple[str, ...] | None = None  # for requests that name none. None leaves it to the model's default


class Service:
    """Only the event loop's thread changes it."""

    def __init__(self, llm: LLM, options: ServerOptions) -> None:
        self.llm, self.options, self.metrics = llm, options, Metrics(llm)
        self.alias = options.alias or (Path(llm.name).name if Path(llm.name).exists() else llm.name)
        self.started, self.is_ready, self._queued = int(time.time()), False, 0
        self.accounts = collections.defaultdict[str, Account](
            lambda: Account([Slot(index) for index in range(llm.budget.max_sequences)])
        )
        # Calls that keep a thread waiting on the engine must leave others for reading prompts.
        self.long_calls = asyncio.Semaphore(2)

    @contextlib.contextmanager
    def queueing(self, sequences: int, field: str) -> Generator[None]:
        limit = self.options.max_queue
        if sequences > limit:
            raise Fault.at(field, f"this asks for {sequences} sequences, and the limit is {limit}")
        if self._queued + sequences > limit:
            raise Fault(
                429, f"the queue is full, at {limit} sequences; try again", code="rate_limit_exceeded"
            )
        self._queued += sequences
        try:
            yield
        finally:
            self._queued -= sequences
