"""Runs a user's batch, which has been checked, as steps of static shapes."""

from collections.abc import Callable

import numpy as np

from lamina.errors import LaminaError
from lamina.runtime.batch import Run
from lamina.runtime.engine import Engine
from lamina.runtime.flight import NOT_FINITE
from lamina.runtime.history import History, Stretch
from lamina.runtime.plan import Plan
from lamina.runtime.programs import on_host
from lamina.runtime.selection import Selection


class Decoding:
    """On the engine's thread, and on the first replica. A sequence's id is its row of the page table."""

    def __init__(
        self,
        engine: Engine,
        histories: dict[int, History],
        embeddings: dict[int, np.ndarray],
        adapters: Selection,
        is_cancelled: Callable[[], bool],
    ) -> None:
        self._adapters = adapters
        self._engine, self._histories, self._embeddings = engine, histories, embeddings
        self._is_cancelled, self._budget, self._scheduler = is_cancelled, engine.budget, engine.schedulers[0]
        self._pool, self._page_table = self._scheduler.pool, np.zeros(engine.budget.table_shape, np.int32)
        self._logits = [np.empty((0, engine.budget.vocabulary_size), np.float32)]
        self._plan, self._unwritten = Plan(), set[int]()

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
            rows, outputs = len(self._plan.tokens) + 1, len(self._plan.outputs) + flag
            if rows > self._budget.step_tokens or outputs > self._budget.step_outputs:
                self._flush()
            run = Run(leader, chain.written, [cell.token], flag, cell.position - chain.written)
            self._plan.add_inputs(run, self._embeddings)
            self._unwritten.add(chain.pages[chain.written // self._pool.page_size])
            chain.written += 1
        if followers and not set(followers).isdisjoint(self._plan.sequences):
            self._flush()  # which still needs their own pages
        for key in followers:
            self._pool.trim(self._histories[key].chain)
            self._histories[key].chain = self._pool.fork(chain)
        for key in stretch.sequences:
            self._histories[key].cells += stretch.cells

    def _flush(self) -> None:
        if self._is_cancelled():
            raise LaminaError("the batch was cancelled")
        plan, replicas = self._plan, self._engine.replicas
        if plan.tokens:
            plan.adapters = dict.fromkeys(plan.sequences if self._adapters else (), self._adapters)
            sizes = self._budget.bucket_for(len(plan.tokens), len(plan.outputs))
            outputs = self._engine.programs.run(
                [plan, *[Plan()] * (replicas - 1)], [self._page_table] * replicas, sizes
            )
            if plan.outputs:
                self._logits.append(on_host(outputs.logits)[0, : len(plan.outputs)])
        self._plan, self._unwritten = Plan(), set()
