"""Runs a user's batch, which has been checked, as steps of static shapes."""

from collections.abc import Callable

import numpy as np

from lamina.errors import LaminaError
from lamina.runtime.batch import Run
from lamina.runtime.engine import Engine
from lamina.runtime.flight import NOT_FINITE, embedded, work_for
from lamina.runtime.history import History, Stretch
from lamina.runtime.programs import on_host
from lamina.runtime.scheduler import Plan


class Decoding:
    """On the engine's thread, and on the first replica. A sequence's id is its row of the page table."""

    def __init__(
        self,
        engine: Engine,
        histories: dict[int, History],
        embeddings: dict[int, np.ndarray],
        is_cancelled: Callable[[], bool],
    ) -> None:
        self._engine, self._histories, self._embeddings = engine, histories, embeddings
        self._is_cancelled, self._budget, self._scheduler = is_cancelled, engine.budget, engine.schedulers[0]
        self._pool, self._page_table = self._scheduler.pool, np.zeros(engine.budget.table_shape, np.int32)
        self._logits = [np.empty((0, engine.budget.vocabulary_size), np.float32)]
        self._begin_step()

    def run(self, stretches: list[Stretch]) -> np.ndarray:
        """If it fails, every sequence is left as it was."""
        keys = {key for stretch in stretches for key in stretch.sequences}
        lengths = {key: len(self._histories.setdefault(key, History()).cells) for key in keys}
        try:
            for stretch in stretches:
                self._add(stretch)
            self._flush()
            logits = np.concatenate(self._logits)
            if not np.isfinite(logits).all():
                raise LaminaError(f"{self._engine.name}: {NOT_FINITE}")
            return logits
        except LaminaError:
            for key, length in lengths.items():
                del self._histories[key].cells[length:]
                self._pool.trim(self._histories[key].chain, length)
            raise

    def _add(self, stretch: Stretch) -> None:
        """The first of its sequences computes it, and the others share those pages."""
        leader, *followers = stretch.sequences
        chain = self._histories[leader].chain
        if (
            chain.written % self._pool.page_size
            and chain.writable == chain.written
            and chain.pages[-1] in self._unwritten
        ):
            self._flush()  # its last page is about to be copied
        if (stop := chain.written + len(stretch.cells)) > chain.writable:
            self._scheduler.make_room(chain, max(chain.written, chain.writable), stop)
        self._page_table[leader, : len(chain.pages)] = chain.pages
        for cell, flag in zip(stretch.cells, stretch.flags, strict=True):
            if (
                len(self._runs) == self._budget.step_tokens
                or self._outputs + flag > self._budget.step_outputs
            ):
                self._flush()
            self._runs.append(Run(leader, chain.written, [cell.token], flag, cell.position - chain.written))
            self._unwritten.add(chain.pages[chain.written // self._pool.page_size])
            self._outputs, chain.written = self._outputs + flag, chain.written + 1
        self._rows.add(leader)
        if self._rows.intersection(followers):
            self._flush()  # which still needs their own pages
        for key in followers:
            self._pool.trim(self._histories[key].chain)
            self._histories[key].chain = self._pool.fork(chain)
        for key in stretch.sequences:
            self._histories[key].cells += stretch.cells

    def _begin_step(self) -> None:
        self._runs: list[Run] = []
        self._rows: set[int] = set()
        self._unwritten: set[int] = set()
        self._outputs: int = 0

    def _flush(self) -> None:
        if self._is_cancelled():
            raise LaminaError("the batch was cancelled")
        if self._runs:
            programs, sizes = self._engine.programs, self._budget.bucket_for(len(self._runs), self._outputs)
            plans = [Plan(self._runs), *[Plan()] * (programs.replicas - 1)]
            embeddings = None
            if self._embeddings:
                shape = sizes[0], self._budget.width
                embeddings = np.array(
                    [embedded(p.runs, [self._embeddings] * len(p.runs), shape) for p in plans]
                )
            outputs = programs.run([work_for(plan, self._page_table, *sizes) for plan in plans], embeddings)
            if self._outputs:
                self._logits.append(on_host(outputs.logits)[0, : self._outputs])
        self._begin_step()
