"""How far Lamina and llama.cpp each stray from a float model when they run its quantized files.

    python benchmarks/divergence.py FOLDER_OF_LLAMA_CPP_PROGRAMS TEXT BASE.gguf QUANTIZED.gguf...

Both are held to the same base, the log-probabilities that `llama-perplexity` saves for BASE.gguf.
With `--kv-cache q8_0 q4_0`, it compares those cache types for each file, with and without rotation.
"""

import argparse
import itertools
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lamina

HEADER_BYTES = 20
FLOOR = -16  # llama.cpp leaves out tokens that are less likely than this


class Scores(NamedTuple):
    divergence: float  # the mean KL divergence from the base
    perplexity: float


def perplexity_tool(programs: Path, model: Path, base: Path, *flags: object, rotates: bool = True) -> str:
    command = [programs / "llama-perplexity", "-m", model, "--kl-divergence-base", base, *flags]
    environment = os.environ | {"LLAMA_ATTN_ROT_DISABLE": str(int(not rotates))}
    done = subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True, env=environment
    )
    return done.stdout + done.stderr


def peer_scores(programs: Path, model: Path, base: Path, *flags: object, rotates: bool = True) -> Scores:
    printed = perplexity_tool(programs, model, base, "--kl-divergence", *flags, rotates=rotates)
    found = re.search(r"Mean PPL\(Q\)\s+:\s+([\d.]+).*Mean\s+KLD:\s+([\d.]+)", printed, re.DOTALL)
    assert found, "llama-perplexity printed no perplexity and mean KL divergence"
    return Scores(float(found[2]), float(found[1]))


def own_logprobs(llm: lamina.LLM, chunk: list[int]) -> np.ndarray:
    """At the positions that llama.cpp scores: the second half of a chunk, less its last."""
    start = llm.tokenizer.encode("")  # a BOS, if the model wants one, replaces the first token
    logits = llm.logits(start + chunk[len(start) :])[len(chunk) // 2 : -1].astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def own_scores(model: Path, base: Path, **options: object) -> Scores:
    context, vocabulary, chunks = np.fromfile(base, np.int32, 3, offset=8).tolist()
    tokens = np.fromfile(base, np.int32, chunks * context, offset=HEADER_BYTES).reshape(chunks, context)
    record = np.dtype([("step", "f4"), ("floor", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
    records = np.memmap(base, record, "r", HEADER_BYTES + tokens.nbytes).reshape(chunks, -1)
    divergences, losses = [], []
    with lamina.load(model, **options) as llm:
        for chunk, saved in zip(tokens.tolist(), records, strict=True):
            ours = own_logprobs(llm, chunk)
            theirs = saved["floor"][:, None] + saved["step"][:, None] * saved["codes"][:, :vocabulary]
            divergences.append(np.sum(np.exp(theirs) * (theirs - ours), axis=1, where=theirs > FLOOR))
            losses.append(-ours[np.arange(len(ours)), chunk[context // 2 + 1 :]])
    return Scores(float(np.mean(divergences)), float(np.exp(np.mean(losses))))


def compare_models(programs: Path, models: list[Path], base: Path) -> None:
    print("| Model | Lamina | llama.cpp | Ratio |\n|---|--:|--:|--:|")
    for model in models:
        ours, theirs = own_scores(model, base).divergence, peer_scores(programs, model, base).divergence
        print(f"| {model.stem} | {ours:.5f} | {theirs:.5f} | {ours / theirs:.3f} |", flush=True)


def compare_caches(programs: Path, model: Path, base: Path, types: list[str]) -> None:
    """Each engine's perplexity is set against its own with an f16 cache."""
    print(f"| Cache of {model.stem} | Hadamard | Lamina's PPL | llama.cpp's | Lamina's KL | llama.cpp's |")
    print("|---|---|--:|--:|--:|--:|")
    rows: list[list[Scores]] = []
    for type, rotates in [("f16", False), *itertools.product(types, (True, False))]:
        flags = "-ctk", type.split("/")[0], "-ctv", type.split("/")[-1]
        ours = own_scores(model, base, kv_cache=type, kv_hadamard=rotates)
        rows.append([ours, peer_scores(programs, model, base, *flags, rotates=rotates)])
        cells = [
            f"{scores.perplexity:.3f} ({scores.perplexity / f16.perplexity - 1:+.2%})"
            for scores, f16 in zip(rows[-1], rows[0], strict=True)
        ] + [f"{scores.divergence:.5f}" for scores in rows[-1]]
        print(f"| {type} | {'Yes' if rotates else 'No'} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("programs", "text", "base"):
        parser.add_argument(name, type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--chunks", type=int, default=20)
    parser.add_argument("--kv-cache", nargs="+", metavar="KEYS[/VALUES]")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder, "base.bin")
        text = ["-f", arguments.text, "--chunks", arguments.chunks]
        perplexity_tool(arguments.programs, arguments.base, base, *text)
        if arguments.kv_cache:
            for model in arguments.models:
                compare_caches(arguments.programs, model, base, arguments.kv_cache)
        else:
            compare_models(arguments.programs, arguments.models, base)


if __name__ == "__main__":
    main()
