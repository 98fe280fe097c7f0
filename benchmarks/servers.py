"""Time `lamina serve` beside llama-server with 16 clients, and beside `generate_batch` with 64.

    python benchmarks/servers.py FOLDER_OF_LLAMA_CPP_PROGRAMS MODEL.gguf

The clients stream, and do no more than read, as they share the cores with the server.
"""

import argparse
import asyncio
import contextlib
import json
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lamina

SEQUENCES, PROMPT_TOKENS, OUTPUT_TOKENS = 16, 64, 64
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "ignore_eos": True}


class Round(NamedTuple):
    rate: float  # generated tokens a second, from the first request until the last token
    first_token: float  # the median over the clients, in seconds


@contextlib.contextmanager
def started(*command: object) -> Generator[int]:
    """A server's port, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*map(str, command), "--port", str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_ready(port):
                if process.poll() is not None:
                    sys.exit(f"{command[0]} ended with the status {process.returncode}")
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


def _is_ready(port: int) -> bool:
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}/health"
        ).close()
    except OSError:
        return False
    return True


def lamina_server(model: Path, *flags: object) -> contextlib.AbstractContextManager[int]:
    return started(sys.executable, "-m", "lamina", "serve", model, "--speculate", "false", *flags)


def peer_server(programs: Path, model: Path, threads: int) -> contextlib.AbstractContextManager[int]:
    room = ["-np", SEQUENCES, "-c", 256 * SEQUENCES, "--cache-ram", 0]
    return started(programs / "llama-server", "-m", model, "-t", threads, "-fa", "on", *room)


def new_prompts(random: np.random.Generator, count: int) -> list[list[int]]:
    return random.integers(100, 256, (count, PROMPT_TOKENS)).tolist()


def time_clients(port: int, prompts: list[list[int]]) -> Round:
    async def client(prompt: list[int]) -> float:
        body = json.dumps({"prompt": prompt, "n_predict": OUTPUT_TOKENS, "stream": True} | SAMPLING)
        head = f"Host: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"POST /completion HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        await reader.readuntil(b"data: ")
        first, rest = time.perf_counter() - start, await reader.read()
        writer.close()
        assert b'"tokens_predicted":%d' % OUTPUT_TOKENS in rest, rest[-500:]
        return first

    async def together() -> list[float]:
        return await asyncio.gather(*map(client, prompts))

    start = time.perf_counter()
    firsts = asyncio.run(together())
    return Round(len(prompts) * OUTPUT_TOKENS / (time.perf_counter() - start), statistics.median(firsts))


def batch_rate(llm: lamina.LLM, prompts: list[list[int]]) -> float:
    start = time.perf_counter()
    llm.generate_batch(prompts, max_tokens=OUTPUT_TOKENS, progress=False, **SAMPLING)
    return len(prompts) * OUTPUT_TOKENS / (time.perf_counter() - start)


def report(name: str, turns: list[tuple[float, float]]) -> None:
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    ratios = [first / second for first, second in turns]
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"| {name} | {ours:.4g} | {theirs:.4g} | {spread} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", type=Path, help="holds llama-server")
    parser.add_argument("model", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments, random = parser.parse_args(), np.random.default_rng(0)

    print("| What | Lamina's server | Other | Ratio |\n|---|--:|--:|--:|")
    with (
        lamina.load(arguments.model, speculate=False) as llm,
        lamina_server(arguments.model) as ours,
        peer_server(arguments.programs, arguments.model, llm.backend.threads) as theirs,
    ):
        batch_rate(llm, new_prompts(random, SEQUENCES + 1))  # compiles
        rounds = [
            [time_clients(port, prompts) for port in (ours, theirs)]
            for prompts in (new_prompts(random, SEQUENCES) for _ in range(arguments.repeats))
        ]
        report("16 clients beside llama-server, tokens a second", [(a.rate, b.rate) for a, b in rounds])
        report("Seconds to the first token", [(a.first_token, b.first_token) for a, b in rounds])
        batches = (new_prompts(random, 64) for _ in range(arguments.repeats))
        turns = [(time_clients(ours, prompts).rate, batch_rate(llm, prompts)) for prompts in batches]
        report("64 clients beside generate_batch, tokens a second", turns)


if __name__ == "__main__":
    main()
