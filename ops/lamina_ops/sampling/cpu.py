"""A whole draw as one CPU kernel."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from lamina_ops.native.code import F32, I32, I64, LANES, Code, Pointer, Value
from lamina_ops.native.launch import Cpu, Input, Job, Output, Size
from lamina_ops.native.rows import live_count, pad_to
from lamina_ops.sampling import rules
from lamina_ops.sampling.cpu_candidates import ABSENT, SCRATCH_ROWS, Row
from lamina_ops.sampling.settings import Basics, Extras, ExtraSettings


def _launch(
    cpu: Cpu,
    kernel: Callable[..., None],
    live: jax.Array,
    logits: jax.Array,
    results: dict[str, Output],
    **arguments: Any,
) -> list[jax.Array]:
    """Rows take turns on one task for each thread, so that its scratch memory stays in that core's cache."""
    padded, tasks = pad_to(logits, LANES, ABSENT), min(cpu.threads, len(logits))
    rows, width = padded.shape
    job = Job(
        kernel, tasks, live=Input(live), rows=Size(rows), tasks_in_all=Size(tasks), logits=Input(padded),
        width=Size(width), scratch=Output((tasks, SCRATCH_ROWS, width)), **results, **arguments,
    )  # fmt: skip
    return cpu.launch([[job]], list(results.values()))


class _Task:
    def __init__(
        self, task: Value, *, live: Pointer, rows: Value, tasks_in_all: Value, logits: Pointer, width: Value,
        scratch: Pointer,
    ) -> None:  # fmt: skip
        self.indices: Iterator[Value] = task.code.range(task, live_count(live, rows), tasks_in_all)
        self._logits, self._width, self._scratch = logits, width, scratch + task * width * SCRATCH_ROWS

    def load(self, index: Value, mask: Pointer | None = None) -> Row:
        def scores(at: Value) -> Value:
            loaded = self._logits.load(index * self._width + at)
            if mask is None:
                return loaded
            bits = (mask[at // 32] >> (at % 32).to(I32)) & at.code.constant(
                [1 << i for i in range(LANES)], I32
            )
            return at.code.where(bits.differs(0), loaded, ABSENT)

        return Row(self._scratch, self._width, scores)


def _fields(kind: Any, table: Pointer, index: Value) -> Any:
    count = len(kind._fields)
    return kind._make(table[index * count + field] for field in range(count))


def _draw_plain(
    code: Code, task: Value, *, basics: Pointer, tokens: Pointer, surprises: Pointer, **shared: Any
) -> None:
    work = _Task(task, **shared)
    for index in work.indices:
        tokens[index], surprises[index] = rules.draw(work.load(index), _fields(Basics, basics, index), None)


def _draw_full(
    code: Code, task: Value, *, basics: Pointer, settings: Pointer, mask: Pointer, words: Value,
    biased: Pointer, biases: Pointer, bias_room: Value, penalized: Pointer, penalties: Pointer,
    penalty_room: Value, tokens: Pointer, surprises: Pointer, **shared: Any,
) -> None:  # fmt: skip
    work = _Task(task, **shared)
    for index in work.indices:
        row, extra = work.load(index, mask + index * words), _fields(ExtraSettings, settings, index)
        lists = (biased, biases, bias_room), (penalized, penalties, penalty_room)
        rules.adjust(
            row, extra, *((ids + index * room, values + index * room, room) for ids, values, room in lists)
        )
        row.keep(lambda x: x > ABSENT)
        tokens[index], surprises[index] = rules.draw(row, _fields(Basics, basics, index), extra)


def draw(
    cpu: Cpu, live: jax.Array, logits: jax.Array, basics: jax.Array, extras: Extras | None
) -> tuple[jax.Array, jax.Array]:
    results = {"tokens": Output(logits.shape[:1]), "surprises": Output(logits.shape[:1])}
    arguments: dict[str, Any] = {"basics": Input(basics)}
    if extras:
        names = "settings", "mask", "biased", "biases", "penalized", "penalties"
        arrays = dict(zip(names, jax.tree.leaves(extras), strict=True))
        sizes = {"words": "mask", "bias_room": "biased", "penalty_room": "penalized"}
        arguments |= {name: Input(array) for name, array in arrays.items()}
        arguments |= {size: Size(arrays[name].shape[1]) for size, name in sizes.items()}
    tokens, surprises = _launch(
        cpu, _draw_full if extras else _draw_plain, live, logits, results, **arguments
    )
    return tokens.astype(jnp.int32), surprises


def _list_top(
    code: Code, task: Value, *, counts: Pointer, size: Value, tokens: Pointer, **shared: Any
) -> None:
    work = _Task(task, **shared)
    for index in work.indices:
        count = code.clamp(counts[index].to(I64), 0, size)
        for place in code.range(count, size):
            tokens[index * size + place] = -1.0
        with code.when(count > 0):
            row = work.load(index)
            row.keep(rules.top_k(row, count.to(F32)))
            for place in code.range(0, count):
                tokens[index * size + place] = row.pop()


def top_tokens(cpu: Cpu, live: jax.Array, logits: jax.Array, counts: jax.Array, size: int) -> jax.Array:
    results = {"tokens": Output((len(logits), size))}
    return _launch(cpu, _list_top, live, logits, results, counts=Input(counts), size=Size(size))[0].astype(
        jnp.int32
    )
