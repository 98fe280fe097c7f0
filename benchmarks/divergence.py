"""How far Lamina and llama.cpp each stray from a float model when they run its quantized files.

    python benchmarks/divergence.py FOLDER_OF_LLAMA_CPP_PROGRAMS TEXT BASE.gguf QUANTIZED.gguf...

Both are held to the same base, the log-probabilities that `llama-perplexity` saves for BASE.gguf.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import lamina

HEADER_BYTES = 20
FLOOR = -16  # llama.cpp leaves out tokens that are less likely than this


def perplexity_tool(programs: Path, model: Path, base: Path, *flags: object) -> str:
    command = [programs / "llama-perplexity", "-m", model, "--kl-divergence-base", base, *flags]
    done = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
    return done.stdout + done.stderr


def peer_divergence(programs: Path, model: Path, base: Path) -> float:
    found = re.search(r"Mean\s+KLD:\s+([\d.]+)", perplexity_tool(programs, model, base, "--kl-divergence"))
    assert found, "llama-perplexity printed no mean KL divergence"
    return float(found[1])


def own_divergence(model: Path, base: Path, **options: object) -> float:
    """The mean KL divergence over the second half of each chunk, as llama.cpp defines it."""
    context, vocabulary, chunks = np.fromfile(base, np.int32, 3, offset=8).tolist()
    tokens = np.fromfile(base, np.int32, chunks * context, offset=HEADER_BYTES).reshape(chunks, context)
    record = np.dtype([("step", "f4"), ("floor", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
    records = np.memmap(base, record, "r", HEADER_BYTES + tokens.nbytes).reshape(chunks, -1)
    divergences = []
    with lamina.load(model, **options) as llm:
        start = llm.tokenizer.encode("")  # a BOS, if the model wants one, replaces the first token
        for chunk, saved in zip(tokens.tolist(), records, strict=True):
            logits = llm.logits(start + chunk[len(start) :])[context // 2 : -1].astype(np.float64)
            logits -= logits.max(axis=1, keepdims=True)
            ours = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
            theirs = saved["floor"][:, None] + saved["step"][:, None] * saved["codes"][:, :vocabulary]
            divergences.append(np.sum(np.exp(theirs) * (theirs - ours), axis=1, where=theirs > FLOOR))
    return float(np.mean(divergences))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("programs", "text", "base"):
        parser.add_argument(name, type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--chunks", type=int, default=20)
    arguments = parser.parse_args()

    print("| Model | Lamina | llama.cpp | Ratio |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder, "base.bin")
        text = ["-f", arguments.text, "--chunks", arguments.chunks]
        perplexity_tool(arguments.programs, arguments.base, base, *text)
        for model in arguments.models:
            ours, theirs = own_divergence(model, base), peer_divergence(arguments.programs, model, base)
            print(f"| {model.stem} | {ours:.5f} | {theirs:.5f} | {ours / theirs:.3f} |", flush=True)


if __name__ == "__main__":
    main()
