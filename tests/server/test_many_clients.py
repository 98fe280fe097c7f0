"""Clients that come together, leave early, or never stop coming."""

import asyncio
import concurrent.futures
import functools
import gc
import json
import random
import signal
import threading
import time

import httpx
import openai
import pytest

from lamina.runtime.embedder import Embedder
from runtime.engines import Steps, assert_drains
from server.servers import ENDLESS, QUESTION, served, served_by_the_command, wait_until
from server.test_bad_input import BAD, VALID

SMALL_AND_BAD = [case for case in BAD if len(str(case[2])) < 1000]


def test_64_clients_get_what_each_would_alone(server):
    asked = [{"prompt": f"hello {'ab' * (i % 20)}", "seed": i, "max_tokens": 4 + i % 9} for i in range(64)]
    alone = [server.llm.generate(logprobs=True, **request) for request in asked]

    async def ask(client, request):
        if request["seed"] % 8 == 0:
            with pytest.raises(openai.BadRequestError):
                await client.completions.create(model="any", prompt="x" * 200)
        reply = await client.completions.create(
            model="any", logprobs=0, stream=request["seed"] % 2 == 0, **request
        )
        parts = [chunk.choices[0] async for chunk in reply] if request["seed"] % 2 == 0 else reply.choices
        return "".join(part.text for part in parts), [
            x for part in parts for x in part.logprobs.token_logprobs
        ]

    async def together():
        http = httpx.AsyncClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="none", http_client=http
        ) as client:
            return await asyncio.gather(*(ask(client, request) for request in asked))

    assert asyncio.run(together()) == [(one.text, one.logprobs) for one in alone]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages_within_two_steps(server, monkeypatch, stream):
    """The engine is held in a step until the server has seen the client go."""
    go_on, left = threading.Event(), {"route": "/completion", "status": "499"}
    steps, before = Steps(monkeypatch, at=5, action=go_on.wait), server.metric("lamina:replies_total", **left)
    try:
        with server.begin("/completion", ENDLESS | {"stream": stream}):
            assert steps.reached.wait(30) and server.llm.activity.held_pages
        wait_until(lambda: server.metric("lamina:replies_total", **left) > before)
    finally:
        go_on.set()
    wait_until(lambda: not server.llm.activity.held_pages)
    assert steps.count <= 5 + 2


def test_embeddings_stop_when_their_client_leaves(server, monkeypatch):
    batches, go_on, start = [], threading.Event(), Embedder._start
    left = {"route": "/v1/embeddings", "status": "499"}

    def held(*arguments):
        batches.append(arguments)
        go_on.wait(30)
        return start(*arguments)

    monkeypatch.setattr(Embedder, "_start", held)
    with server.begin("/v1/embeddings", {"input": ["x" * 100] * 500}):
        wait_until(lambda: batches)
    wait_until(lambda: server.metric("lamina:replies_total", **left))
    go_on.set()
    server.post("/v1/embeddings", input=["x" * 100] * 5)
    assert len(batches) == 2


def test_requests_that_outlast_the_drain_get_an_error(llm):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with served(llm, drain_seconds=0) as server:
            whole, streamed = (
                pool.submit(
                    httpx.post,
                    f"{server.url}/completion",
                    json=ENDLESS | {"stream": stream},
                    trust_env=False,
                    timeout=60,
                )
                for stream in (False, True)
            )
            wait_until(lambda: llm.activity.running == 2 and llm.activity.held_pages > 4)
        assert whole.result().status_code == 503
        assert streamed.result().text.endswith(f"data: {whole.result().text}\n\n")


def send_one_of_a_mix(server, seed):
    draw = random.Random(seed)
    text, kind = "".join(draw.choices("abc de", k=draw.randint(1, 80))), draw.randrange(8)
    if kind == 0:
        route, field, value = draw.choice(SMALL_AND_BAD)
        assert server.http.post(route, json=VALID[route] | {field: value}).status_code == 400
    elif kind < 3:
        body = ENDLESS | {"prompt": text, "stream": draw.random() < 0.5}
        with server.begin("/completion", body, length=draw.choice([None, None, 10**4])):
            time.sleep(draw.random() / 50)
    elif kind == 3:
        assert server.events("/completion", prompt=text, n_predict=8, n_probs=2)[-1]["stop"]
    elif kind == 4:
        server.post("/score", context=text, continuations=["a", "bc"])
    elif kind == 5:
        server.post("/v1/embeddings", input=[text])
    elif kind == 6:
        server.post("/v1/chat/completions", messages=QUESTION, max_tokens=6, regex=f"[a-z]{{{seed % 40}}}")
    else:
        server.post("/v1/completions", prompt=text, n=2, max_tokens=6, echo=True, logprobs=1)


def growth_over_5000_mixed_requests(server, measure):
    """The first thousands fill the caches and the allocators' pools."""
    readings = []
    for seeds in (range(3000), range(3000, 8000)):
        with concurrent.futures.ThreadPoolExecutor(24) as pool:
            list(pool.map(functools.partial(send_one_of_a_mix, server), seeds))
        wait_until(lambda: not server.metric("lamina:held_pages"))
        readings.append(measure())
    print("before and after:", *readings)
    return readings[1] - readings[0]


@pytest.mark.slow
def test_no_page_or_object_leaks_over_5000_mixed_requests(server):
    def live_objects():
        gc.collect()
        return len(gc.get_objects())

    type(server.llm).warm_up(server.llm)
    assert growth_over_5000_mixed_requests(server, live_objects) < 1000
    assert_drains(server.llm)
    assert not any(slot["is_processing"] for slot in server.http.get("/slots").json())


@pytest.mark.slow
def test_memory_is_flat_over_5000_mixed_requests(model_path, tmp_path):
    """In a process of its own. This one grows even while idle, as Linux refills the huge pages of arrays
    that other tests freed."""
    with served_by_the_command(model_path, tmp_path / "log") as (server, process):
        assert growth_over_5000_mixed_requests(server, lambda: process.memory_info().rss) < 20e6


@pytest.mark.slow
def test_the_command_drains_on_sigterm(model_path, tmp_path):
    flags = ["--max-sequences", "2", "--drain-seconds", "60"]
    with served_by_the_command(model_path, tmp_path / "log", *flags) as (server, process):
        assert server.post("/completion", prompt="a", n_predict=3)["tokens_predicted"]
        body = ENDLESS | {"n_predict": 3000, "stream": True}
        with server.http.stream("POST", "/completion", json=body) as reply:
            process.send_signal(signal.SIGTERM)
            last = json.loads([line for line in reply.iter_lines() if line][-1].removeprefix("data: "))
        assert (last["tokens_predicted"], process.wait(30)) == (3000, 0)
    log = (tmp_path / "log").read_text()
    assert log.index("draining") < log.rindex("POST /completion 200") and "Traceback" not in log
