"""From a config to its results."""

import contextlib
import functools
import os
import platform
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jaxlib
import numpy as np

from lamina.errors import LaminaError
from lamina.evals import bootstrap, processes
from lamina.evals.config import Config
from lamina.evals.document import Document
from lamina.evals.inputs import Inputs
from lamina.evals.journal import Journal, claimed, difference
from lamina.evals.plan import Job, Planner, Stage
from lamina.evals.progress import progress_bar
from lamina.evals.results import Results
from lamina.evals.tasks import Record
from lamina.home import expanded
from lamina.llm import LLM
from lamina.loading.settings import file_error
from lamina.runtime.setup import start_jax
from lamina_ops.backend import default_device


def run(
    config: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    progress: bool = True,
) -> Results:
    """Score a config's models on its tasks. The config is a YAML file, or the same as a dict.

    With `out`, the results are written to that folder, and a run that was stopped there goes on.
    `overrides` are values by dotted key, as in {"tasks.0.limit": 50}, or strings such as "tasks.0.limit=50".
    """
    if out is not None and (not isinstance(out, str | os.PathLike) or out == "" or "\0" in str(out)):
        raise LaminaError(f"out is the path of a folder, not {out!r:.60}")
    if "://" in str(out):
        raise file_error(out, "the results need a local or mounted folder, not a URL")
    start_jax()
    is_first = jax.process_index() == 0
    folder = expanded(out).absolute() if out and is_first else None

    with jax.set_mesh(None), contextlib.ExitStack() as stack:  # a caller's mesh is not these models'
        inputs = processes.together(lambda: Inputs(Config.parse(Document.open(config, overrides))))
        _agree(identity := inputs.identity())
        stages = processes.together(Planner(inputs).stages)
        loads = [stage.describe() for stage in stages]
        kernels = {load["model"]: load["kernels"] for load in loads}
        _agree(
            identity := identity | {"versions": _versions(), "device": _device()["kind"], "kernels": kernels}
        )

        earlier, file = processes.together(
            lambda: stack.enter_context(claimed(folder, identity)) if folder else ([], None)
        )
        journal = Journal(processes.gather(earlier)[0], file)
        for stage in stages:
            _run_stage(stage, inputs, journal, progress and is_first)
        results = _results(inputs, loads, journal)
        processes.together(lambda: results.write(folder) if folder else None)
    return results


def _agree(identity: dict[str, Any]) -> None:
    first, *others = processes.gather(identity)
    for index, other in enumerate(others, 1):
        if change := difference(first, other):
            raise LaminaError(f"from process 0 to process {index}, the run differs: {change}")


def _run_stage(stage: Stage, inputs: Inputs, journal: Journal, progress: bool) -> None:
    model = stage.model.name
    left = [
        (job, todo) for job in stage.jobs if (todo := journal.missing(model, job.task.name, len(job.samples)))
    ]
    if not left:
        return
    with processes.together(stage.checked.load) as llm:
        for job, todo in left:
            task, total = job.task.name, len(job.samples)
            with (
                inputs.blaming(("tasks", inputs.config.tasks.index(job.task)), f"for {model}"),
                progress_bar(f"{model}: {task}", total - len(todo), total, progress) as advance,
                processes.together(functools.partial(_load_base, job)) as base,
            ):
                for seconds, record in _timed(_records(stage, job, todo, llm, base)):
                    journal.add((model, task, seconds, record))
                    advance()


def _load_base(job: Job) -> contextlib.AbstractContextManager[LLM | None]:
    return job.base.load() if job.base else contextlib.nullcontext()


def _records(stage: Stage, job: Job, indices: list[int], llm: LLM, base: LLM | None) -> Iterator[Record]:
    score = functools.partial(job.task.score, llm, job.samples, base=base)
    if jax.process_count() == 1:
        return score(indices)
    if not stage.in_lockstep:
        workers = 1 if job.task.is_timed else jax.process_count()
        return processes.shared(score, indices, workers, stage.round_size)
    # Every process gets the same records, except for timings.
    return iter(processes.gather(list(score(indices)))[0]) if job.task.is_timed else score(indices)


def _timed(records: Iterable[Record]) -> Iterator[tuple[float, Record]]:
    """Each with the seconds since the one before."""
    last = time.perf_counter()
    for record in records:
        before, last = last, time.perf_counter()
        yield last - before, record


def _results(inputs: Inputs, loads: list[dict[str, Any]], journal: Journal) -> Results:
    config = inputs.config
    samples = {(m.name, t.name): journal.records(m.name, t.name) for m in config.models for t in config.tasks}
    rows, comparisons = [], []
    for task in config.tasks:
        metrics = {model.name: task.metrics(samples[model.name, task.name]) for model in config.models}
        for model, own in metrics.items():
            seconds = journal.seconds(model, task.name)
            rows += [
                {"model": model, "task": task.name, "metric": metric.name, "value": metric.value}
                | {"stderr": metric.stderr, "n": metric.n, "seconds": seconds}
                for metric in own
            ]
        comparisons += [
            {"task": task.name} | row for row in bootstrap.compare(metrics, **vars(config.bootstrap))
        ]
    hashes = [*inputs.model_hashes.values(), *inputs.task_hashes.values()]
    contents = {
        "results": rows,
        "comparisons": comparisons,
        "config": config.resolved(),
        "versions": _versions() | {"python": platform.python_version(), "numpy": np.__version__},
        "device": _device(),
        "loads": loads,
        "files": {path: digest for files in hashes for path, digest in files.items()},
    }
    return Results.of(contents, samples)


def _versions() -> dict[str, str]:
    """Those that a model's bits depend on."""
    import importlib.metadata

    return {
        "lamina": importlib.metadata.version("lamina"),
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
    }


def _device() -> dict[str, Any]:
    device = default_device()
    return {
        "platform": device.platform,
        "kind": device.device_kind,
        "host": f"{platform.system()} {platform.machine()}",
        "devices": jax.device_count(),
        "processes": jax.process_count(),
    }
