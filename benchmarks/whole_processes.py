"""Rows that time a whole process: evals, and the way to a first token."""

import compileall
import functools
import json
import re
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from peers import Peer, Table, run

import lamina
import lamina_ops


class Task(NamedTuple):
    file: str
    keys: dict[str, int]
    peer_flags: str  # the file's name follows
    peer_result: str  # a pattern, whose last match counts
    metric: str
    scale: int


class Usage(NamedTuple):
    seconds: float
    megabytes: float  # resident, at the peak


TASKS = {
    "hellaswag": Task(
        "hellaswag_val_full.txt", {"limit": 400}, "--hellaswag -f", r"\n\d+\t([\d.]+)", "accuracy", 100
    ),
    "winogrande": Task(
        "winogrande-debiased-eval.csv", {}, "--winogrande -bf", r"tasks\): ([\d.]+)", "accuracy", 100
    ),
    "perplexity": Task(
        "wiki.test.raw", {"chunks": 100}, "--chunks 100 -f", r"PPL.* = ([\d.]+)", "perplexity", 1
    ),
}
FILES = [task.file for task in TASKS.values()]


def lamina_command(*arguments: object, loading: Mapping[str, object] = {}) -> list[object]:
    return [
        sys.executable,
        "-m",
        "lamina",
        *arguments,
        *(f"--{name}={value}" for name, value in loading.items()),
    ]


def evals(table: Table, model: Path, data: Path, loading: Mapping[str, object]) -> None:
    """Each of Lamina's runs has a new folder, so that none resumes."""
    results, data = dict[str, float](), data.resolve()

    def ours(name: str, keys: dict[str, int]) -> float:
        task = TASKS[name]
        tasks = [{"type": name, "data": str(data / task.file), **keys}]
        with tempfile.TemporaryDirectory() as folder:
            config, out = Path(folder, "config.yaml"), Path(folder, "out")
            config.write_text(
                json.dumps({"models": [{"model": str(model.resolve()), **loading}], "tasks": tasks})
            )
            seconds = _usage(lamina_command("eval", config, "--out", out)).seconds
            rows = json.loads((out / "results.json").read_text())["results"]
        results["Lamina"] = task.scale * next(row["value"] for row in rows if row["metric"] == task.metric)
        return seconds

    @functools.cache
    def best_setting(peer: Peer) -> str:
        """By a short trial, as a whole task with each would take too long."""
        trial = "--chunks", 8, "-f", data / TASKS["perplexity"].file
        return min(
            peer.settings, key=lambda one: _usage(peer.command("llama-perplexity", model, one, *trial))
        )

    def theirs(task: Task, peer: Peer, setting: str) -> float | None:
        if setting != best_setting(peer):
            return None
        start = time.perf_counter()
        printed = run(
            *peer.command("llama-perplexity", model, setting, *task.peer_flags.split(), data / task.file)
        )
        results[peer.name] = float([*re.findall(task.peer_result, printed)][-1])
        return time.perf_counter() - start

    for name, task in TASKS.items():
        ours(name, dict.fromkeys(task.keys or ["limit"], 16))  # compiles
        table.compare(
            f"{model.stem}, {name}, seconds",
            functools.partial(ours, name, task.keys),
            functools.partial(theirs, task),
            lambda _: ", ".join(f"{result:.2f}" for result in results.values()),
            lower_is_better=True,
        )


def start_up(table: Table, model: Path, loading: Mapping[str, object]) -> None:
    """One token after a prompt of six, with room for a context of 4,096."""
    command = lamina_command(
        "generate", model.resolve(), "The capital of Sweden is", "--max-tokens=1", loading=loading
    )

    def cold() -> Usage:
        with tempfile.TemporaryDirectory() as empty:
            return _usage(command, LAMINA_CACHE_DIR=empty)

    def theirs(peer: Peer, setting: str) -> Usage:
        return _usage(
            peer.command("llama-batched-bench", model, setting, "-npp", 6, "-ntg", 1, "-npl", 1, "-c", 4096)
        )

    for package in lamina, lamina_ops:  # pip does this too, but not for a checkout
        compileall.compile_dir(package.__path__[0], quiet=2)
    _usage(command)
    for name, ours, field in [
        ("first token, seconds", lambda: _usage(command), "seconds"),
        ("first token with no compile cache, seconds", cold, "seconds"),
        ("peak memory, MB", lambda: _usage(command), "megabytes"),
    ]:
        table.compare(
            f"{model.stem}, {name}",
            lambda ours=ours, field=field: getattr(ours(), field),
            lambda peer, setting, field=field: getattr(theirs(peer, setting), field),
            lower_is_better=True,
        )


def _usage(command: list[object], **environment: str) -> Usage:
    """From a process of its own, since a child's peak starts at its parent's size."""
    meter = (
        "import resource, subprocess as s, sys, time; start = time.perf_counter();"
        "s.run(sys.argv[1:], check=True, capture_output=True);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    seconds, kibibytes = map(float, run(sys.executable, "-c", meter, *command, **environment).split())
    return Usage(seconds, kibibytes * 1024 / 1e6)
