"""Ways to wait for requests. Whatever ends one early, such as Ctrl-C or a closed stream, cancels the rest."""

import asyncio
import contextlib
import itertools
import queue
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

lazy from rich.console import Console
lazy from rich.progress import MofNCompleteColumn, Progress

from lamina.errors import LaminaError
from lamina.results import Piece
from lamina.runtime.answers import Answer
from lamina.runtime.engine import Engine
from lamina.runtime.forks import refuse_forked_child
from lamina.runtime.request import Request

SECONDS_BEFORE_PROGRESS = 2


class Job(NamedTuple):
    """The requests that make up one result."""

    requests: Sequence[Request]
    result: Callable[[], Any]


def as_completed(
    engine: Engine, jobs: Iterable[Job | LaminaError], batch: int = 0
) -> Generator[tuple[int, Any]]:
    """Each job's index with its result or error. Jobs are taken `batch` at a time, to keep as many queued."""
    batch = batch or 2 * engine.budget.max_sequences * engine.replicas
    ended: queue.SimpleQueue[Request] = queue.SimpleQueue()
    upcoming, owners, remaining = enumerate(jobs), dict[Request, tuple[int, Job]](), dict[int, int]()
    try:
        while True:
            taken = list(itertools.islice(upcoming, batch)) if len(remaining) <= batch else []
            ready: list[tuple[int, Any]] = [
                (index, job) for index, job in taken if isinstance(job, LaminaError)
            ]
            requests: list[Request] = []
            for index, job in taken:
                if isinstance(job, Job):
                    owners |= dict.fromkeys(job.requests, (index, job))
                    remaining[index] = len(job.requests)
                    requests += job.requests
            if requests:
                _submit(engine, requests, ended.put)
            yield from ready
            if not taken and not remaining:
                return
            if not taken:
                index, job = owners.pop(_next(ended))
                remaining[index] -= 1
                if not remaining[index]:
                    del remaining[index]
                    yield index, next((r.error for r in job.requests if r.error), None) or job.result()
    finally:
        for request in owners:
            engine.cancel(request)


def gather(
    engine: Engine,
    jobs: Sequence[Job | LaminaError],
    progress: bool | None = None,
    return_errors: bool = False,
) -> list[Any]:
    """The results in order. A job that fails stops no other, and its error carries their results."""
    results: list[Any] = [None] * len(jobs)
    with (
        contextlib.closing(as_completed(engine, jobs, len(jobs))) as ended,
        progress_bar(len(jobs), progress) as advance,
    ):
        for index, result in ended:
            results[index] = result
            advance()
    for result in results:
        if isinstance(result, Exception) and not return_errors:
            if isinstance(result, LaminaError):
                result.results = results
            raise result
    return results


async def agather(engine: Engine, jobs: Sequence[Job]) -> list[Any]:
    """The results in order. The first error cancels the rest."""
    requests, ended = [request for job in jobs for request in job.requests], asyncio.Queue[Request]()
    with _running(engine, requests, _notifier(engine, ended)):
        for _ in requests:
            if error := (await ended.get()).error:
                raise error
    return [job.result() for job in jobs]


def stream(engine: Engine, answers: list[Answer]) -> Generator[Piece]:
    changed: queue.SimpleQueue[Request] = queue.SimpleQueue()
    unfinished = _streamed(answers)
    with _running(engine, list(unfinished), changed.put):
        while unfinished:
            yield from _news(unfinished, _next(changed))


async def astream(engine: Engine, groups: Sequence[list[Answer]]) -> AsyncGenerator[tuple[int, Piece]]:
    """Each piece with the index of its answer's group."""
    indices: dict[Request, int] = {one.request: index for index, group in enumerate(groups) for one in group}
    unfinished, changed = _streamed(itertools.chain(*groups)), asyncio.Queue[Request]()
    with _running(engine, list(unfinished), _notifier(engine, changed)):
        while unfinished:
            for piece in _news(unfinished, request := await changed.get()):
                yield indices[request], piece


def _notifier(engine: Engine, events: asyncio.Queue[Request]) -> Callable[[Request], None]:
    loop = asyncio.get_running_loop()

    def notify(request: Request) -> None:
        try:
            loop.call_soon_threadsafe(events.put_nowait, request)
        except RuntimeError:  # the loop was closed with the request under way
            engine.cancel(request)

    return notify


@contextlib.contextmanager
def _running(engine: Engine, requests: list[Request], notify: Callable[[Request], object]) -> Generator[None]:
    try:
        _submit(engine, requests, notify)
        yield
    finally:
        for request in requests:
            engine.cancel(request)


def _streamed(answers: Iterable[Answer]) -> dict[Request, Answer]:
    by_request: dict[Request, Answer] = {answer.request: answer for answer in answers}
    for answer in by_request.values():
        answer.request.streams = True
    return by_request


def _news(unfinished: dict[Request, Answer], request: Request) -> list[Piece]:
    if request not in unfinished:
        return []
    pieces = list(unfinished[request].pieces())
    if unfinished[request].is_done:
        del unfinished[request]
    return pieces


def _submit(engine: Engine, requests: list[Request], notify: Callable[[Request], object]) -> None:
    for request in requests:
        request.notify, request.queued_at = notify, time.perf_counter()
        if request.next_output >= request.end:
            request.finish()
    engine.submit(requests)


def _next(events: queue.SimpleQueue[Request]) -> Request:
    refuse_forked_child()
    return events.get()


@contextlib.contextmanager
def progress_bar(total: int, wanted: bool | None) -> Generator[Callable[[], None]]:
    """By default a bar appears once a job has proved long, in a terminal or a notebook."""
    if wanted is False or (wanted is None and total < 2):
        yield lambda: None
        return
    console, start = Console(stderr=True), time.monotonic()
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=not wanted,
        redirect_stdout=False,
        redirect_stderr=False,
        refresh_per_second=2,
    )
    task, visible = bar.add_task("requests", total=total), console.is_terminal or console.is_jupyter

    def advance() -> None:
        bar.advance(task)
        if visible and time.monotonic() > start + SECONDS_BEFORE_PROGRESS:
            bar.start()

    try:
        if wanted:
            bar.start()
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
