"""Time Lamina's tokenizers beside llama.cpp's, in one run.

    python benchmarks/tokenize_beside_llama_cpp.py FOLDER_OF_LLAMA_CPP_PROGRAMS TEXT MODEL.gguf...

A model may be a vocabulary with no weights. The two take turns, each on one thread, and Lamina keeps nothing
from one turn to the next. llama.cpp's time is the one that llama-perplexity reports for tokenizing.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from lamina import Tokenizer
from lamina.loading import open_checkpoint

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from tiny import write_tiny

_LOAD = "import sys, time; t = time.perf_counter(); import lamina; lamina.Tokenizer.load(sys.argv[1]); "
_LOAD += "print(time.perf_counter() - t)"


def seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def cold_load_seconds(model: Path) -> float:
    """In a new process, with the imports."""
    return float(subprocess.run([sys.executable, "-c", _LOAD, model], check=True, capture_output=True).stdout)


def with_tiny_weights(model: Path, path: Path) -> Path:
    """llama-perplexity wants a model, so the vocabulary gets a small one."""
    keys = {key: value for key, value in open_checkpoint(model).metadata.items() if "tokenizer.ggml." in key}
    absent = dict.fromkeys(f"tokenizer.ggml.{key}" for key in ("pre", "merges", "eot_token_id"))
    keys = absent | keys | {"tokenizer.ggml.add_eos_token": False}
    return write_tiny(path, metadata=keys, layers=1, tied=True)


def peer_seconds(programs: Path, model: Path, text: Path) -> float:
    command = [
        programs / "llama-perplexity",
        "-m",
        model,
        "-f",
        text,
        "-c",
        "32",
        "-b",
        "32",
        "--chunks",
        "1",
    ]
    done = subprocess.run([*command, "-t", "1"], capture_output=True, text=True, errors="replace")
    if not (took := re.search(r"tokenization took ([\d.]+) ms", done.stdout + done.stderr)):
        raise SystemExit(f"llama-perplexity failed: {done.stderr[-500:]}")
    return float(took[1]) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("programs", type=Path, help="holds llama-perplexity")
    parser.add_argument("text", type=Path, help="such as wiki.test.raw")
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8")

    print(
        "| Model | Entries | Load, s | With imports, s | Lamina, ms | Peer, ms | Ratio | 10 times the text |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for model in arguments.models:
        tokenizer = Tokenizer.load(model)
        with tempfile.TemporaryDirectory() as folder:
            tiny = with_tiny_weights(model, Path(folder, "tiny.gguf"))
            turns = [
                (
                    seconds(Tokenizer.load, model),
                    cold_load_seconds(model),
                    seconds(tokenizer.encode, text),
                    peer_seconds(arguments.programs, tiny, arguments.text),
                    seconds(tokenizer.encode, text * 10),
                )
                for _ in range(arguments.repeats)
            ]
        load, cold, ours, theirs, tenfold = map(statistics.median, zip(*turns, strict=True))
        print(
            f"| {model.stem} | {len(tokenizer):,} | {load:.2f} | {cold:.2f} | {ours * 1000:.0f} "
            f"| {theirs * 1000:.0f} | {theirs / ours:.2f} | {tenfold / ours:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
