"""Time the whole process of `lamina eval` beside that of `llama-perplexity`, in one run.

    python benchmarks/evals_beside_llama_cpp.py FOLDER_OF_LLAMA_CPP_PROGRAMS MODEL.gguf FOLDER_OF_DATA

The data folder holds wiki.test.raw, hellaswag_val_full.txt and winogrande-debiased-eval.csv. Lamina runs
once untimed, which fills its compile cache and the page cache. Run it on a quiet machine.
"""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil


class Case(NamedTuple):
    file: str
    keys: dict[str, int]
    peer_flags: str  # the file's name follows
    peer_figure: str  # a pattern, whose last match is the result
    metric: str
    scale: int


CASES = {
    "hellaswag": Case(
        "hellaswag_val_full.txt", {"limit": 400}, "--hellaswag -f", r"\n\d+\t([\d.]+)%", "accuracy", 100
    ),
    "winogrande": Case(
        "winogrande-debiased-eval.csv", {}, "--winogrande -bf", r"tasks\): ([\d.]+)", "accuracy", 100
    ),
    "perplexity": Case(
        "wiki.test.raw", {"chunks": 100}, "--chunks 100 -f", r"PPL = ([\d.]+)", "perplexity", 1
    ),
}


def timed(*command: object) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return time.perf_counter() - start, done.stdout + done.stderr


def run_lamina(name: str, arguments: argparse.Namespace) -> tuple[float, float]:
    """Seconds, and the result. Each run has a new folder, so none resumes."""
    case = CASES[name]
    model = {"model": str(arguments.model.resolve()), "threads": arguments.threads}
    task = {"type": name, "data": str(arguments.data.resolve() / case.file), **case.keys}
    with tempfile.TemporaryDirectory() as folder:
        config, out = Path(folder, "config.yaml"), Path(folder, "out")
        config.write_text(json.dumps({"models": [model], "tasks": [task]}))
        seconds, _ = timed(sys.executable, "-m", "lamina", "eval", config, "--out", out)
        rows = json.loads((out / "results.json").read_text())["results"]
    return seconds, case.scale * next(row["value"] for row in rows if row["metric"] == case.metric)


def run_peer(name: str, arguments: argparse.Namespace) -> tuple[float, float]:
    case = CASES[name]
    flags = ["-m", arguments.model, "-t", arguments.threads, *arguments.peer_flags, *case.peer_flags.split()]
    seconds, printed = timed(arguments.programs / "llama-perplexity", *flags, arguments.data / case.file)
    return seconds, float(re.findall(case.peer_figure, printed)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("programs", "model", "data"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--peer-flags", type=shlex.split, default="-fa 1", help="default: -fa 1")
    arguments = parser.parse_args()

    print("| Task | Lamina, s | llama.cpp, s | Ratio | Lamina's result | llama.cpp's |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in arguments.cases:
        run_lamina(name, arguments)
        turns = [(*run_lamina(name, arguments), *run_peer(name, arguments)) for _ in range(arguments.repeats)]
        ours, own_result, theirs, their_result = map(statistics.median, zip(*turns, strict=True))
        times = f"{ours:.1f} | {theirs:.1f} | {theirs / ours:.2f}"
        print(f"| {name} | {times} | {own_result:.3f} | {their_result:.3f} |", flush=True)


if __name__ == "__main__":
    main()
