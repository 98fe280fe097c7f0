"""Rows over HTTP. The clients stream, and do no more than read, as they share the cores with the server."""

import asyncio
import contextlib
import functools
import json
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from peers import Peer, Table, spread
from whole_processes import lamina_command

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


def compare(table: Table, model: Path, loading: Mapping[str, object]) -> None:
    """Beside llama-server with 16 clients, and beside `generate_batch` with 64."""
    random, room = np.random.default_rng(0), ("-np", SEQUENCES, "-c", 256 * SEQUENCES)
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(
            started(*lamina_command("serve", model, "--speculate=false", loading=loading))
        )

        @functools.cache
        def port_of(peer: Peer, setting: str) -> int | None:
            if not (peer.folder / "llama-server").exists():
                return None
            return stack.enter_context(started(*peer.command("llama-server", model, setting, *room)))

        def figure(field: str, port: int | None) -> float | None:
            return port and getattr(time_clients(port, new_prompts(random, SEQUENCES)), field)

        for name, field in ("tokens a second", "rate"), ("seconds to the first token", "first_token"):
            table.compare(
                f"{model.stem}, {SEQUENCES} HTTP clients, {name}",
                functools.partial(figure, field, ours),
                lambda peer, setting, field=field: figure(field, port_of(peer, setting)),
                lower_is_better=field == "first_token",
            )

        llm, ratios = stack.enter_context(lamina.load(model, speculate=False, **loading)), list[float]()
        batch_rate(llm, new_prompts(random, 2 * SEQUENCES + 1))  # compiles

        def crowded() -> float:
            rate = time_clients(ours, prompts := new_prompts(random, 64)).rate
            ratios.append(rate / batch_rate(llm, prompts))
            return rate

        name = f"{model.stem}, 64 HTTP clients, tokens a second"
        table.compare(name, crowded, lambda *_: None, lambda _: f"{spread(ratios)} times generate_batch")
