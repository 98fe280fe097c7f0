"""Runs a user's batch, which has been checked, as steps of static shapes."""

import functools
from collections.abc import Callable

import numpy as np

from lamina.errors import LaminaError
from lamina.runtime.batch import Run
from lamina.runtime.engine import Engine
from lamina.runtime.flight import NOT_FINITE
from lamina.runtime.history import History, Stretch
from lamina.runtime.plan import Plan
from lamina.runtime.pools import Chain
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
        self._pools, self._page_table = self._scheduler.pools, np.zeros(engine.budget.table_shape, np.int32)
        self._logits = [np.empty((0, engine.budget.vocabulary_size), np.float32)]
        self._plan = Plan()
        self._earlier: dict[int, Chain] = {}  # what a trim could not bring back

    def run(self, stretches: list[Stretch]) -> np.ndarray:
        """If it fails, every sequence is left as it was."""
        pools = self._pools
        pools.clear_promises()
        for key in {key for stretch in stretches for key in stretch.sequences}:
            self._earlier[key] = pools.fork(self._histories.setdefault(key, History()).chain, pools.fleeting)
        try:
            for stretch in stretches:
                self._add(stretch)
            self._flush()
            logits = np.concatenate(self._logits)
            if not np.isfinite(logits).all():
                raise LaminaError(f"{self._engine.name}: {NOT_FINITE}")
            return logits
        except LaminaError:
            for key, earlier in self._earlier.items():
                del self._histories[key].cells[earlier.written :]
                pools.roll_back(self._histories[key].chain, earlier)
            raise
        finally:
            for earlier in self._earlier.values():
                pools.trim(earlier)

    def _add(self, stretch: Stretch) -> None:
        """The first of its sequences computes it, and the others share those pages."""
        leader, *followers = stretch.sequences
        pools, chain, row = self._pools, self._histories[leader].chain, self._page_table[leader]
        before = self._plan.sequences
        # A step's rows for one state must be consecutive.
        if (pools.states and leader in before and leader != before[-1]) or pools.would_copy_unwritten(chain):
            self._flush()
        pools.enter(chain, row)
        stop = chain.written + len(stretch.cells)
        for cell, flag in zip(stretch.cells, stretch.flags, strict=True):
            rows, outputs = len(self._plan.tokens) + 1, len(self._plan.outputs) + flag
            if rows > self._budget.step_tokens or outputs > self._budget.step_outputs:
                self._flush()
            if chain.written >= chain.writable:
                in_step = chain.written + self._budget.step_tokens - len(self._plan.tokens)
                self._scheduler.make_room(functools.partial(pools.reserve, chain, min(stop, in_step)))
                pools.enter(chain, row, chain.written)
            run = Run(leader, chain.written, [cell.token], flag, cell.position - chain.written)
            self._plan.add_inputs(run, self._embeddings)
            chain.written += 1
        pools.promise(chain, stop - 1)
        if followers and not set(followers).isdisjoint(self._plan.sequences):
            self._flush()  # which still needs their own pages
        for key in followers:
            pools.trim(self._histories[key].chain)
            self._histories[key].chain = pools.fork(chain)
        for key in stretch.sequences:
            self._histories[key].cells += stretch.cells

    def _flush(self) -> None:
        plan, replicas = self._plan, self._engine.replicas
        if plan.tokens:
            plan.adapters = dict.fromkeys(plan.sequences if self._adapters else (), self._adapters)
            sizes = self._budget.bucket_for(len(plan.tokens), len(plan.outputs))
            outputs = self._engine.programs.run(
                [plan, *[Plan()] * (replicas - 1)], [self._page_table] * replicas, sizes
            )
            if plan.outputs:
                self._logits.append(on_host(outputs.logits)[0, : len(plan.outputs)])
            else:  # or every step would have started by the time that the user interrupts
                self._engine.programs.wait()
        self._plan = Plan()
        self._pools.clear_promises()
        for key in self._earlier:
            self._pools.move_on(self._histories[key].chain, {}, self._pools.fleeting)
        if self._is_cancelled():
            raise LaminaError("the batch was cancelled")
