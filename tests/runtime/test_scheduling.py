"""Requests come and go as they like."""

import asyncio
import itertools
import os
import random
import signal
import threading

import jax
import numpy as np
import pytest

import lamina
from runtime.engines import assert_drains, limit_steps, random_ids

SHORT = {"max_tokens": 5, "seed": 0, "logprobs": True, "ignore_eos": True}
SETTINGS = [
    {"temperature": 0},
    {"top_k": 20, "top_p": 0.9},
    {"min_p": 0.1, "temperature": 1.5, "ignore_eos": False},
    {"repetition_penalty": 1.5, "top_logprobs": 3, "prompt_logprobs": True},
    {"mirostat_tau": 3},
    {"regex": "[a-d]{200}", "banned": ["ab", "cdc"], "stop": "ddd"},
    {"context_shift": True, "max_tokens": 90},
    {"self_extend": 2, "self_extend_window": 8},
]


def random_request(draw):
    stem = random_ids(60, seed=draw.randrange(3))[: draw.randrange(60)]
    prompt = stem + [draw.randrange(128) for _ in range(draw.randint(1, 12))]
    return prompt, SHORT | {"max_tokens": draw.randrange(30), "seed": draw.randrange(99)} | draw.choice(
        SETTINGS
    )


@pytest.fixture(scope="module")
def reference(path):
    with lamina.load(path, context=96, max_sequences=4, prefix_cache=False) as llm:
        yield llm


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 40))])
def test_random_arrivals_cancellations_and_page_pressure(path, reference, monkeypatch, seed):
    draw, page = random.Random(seed), reference.budget.page_bytes
    room = {
        "cache_bytes": 8 * page,
        "spill_bytes": draw.choice([0, 3, 50]) * page,
        "threads": draw.randint(1, 2),
    }
    with lamina.load(path, context=96, max_sequences=4, **room) as llm:
        limit_steps(llm, draw.choice([5, 16, 256]), monkeypatch)
        streams, results = [], []
        while len(results) < 30:
            if len(streams) < 8 and draw.random() < 0.5:
                prompt, options = random_request(draw)
                streams.append((llm.stream(prompt, **options), prompt, options))
            stream, prompt, options = entry = draw.choice(streams or [(None,) * 3])
            if stream and draw.random() < 0.02:
                stream.close()
                streams.remove(entry)
            elif stream and (completion := next(stream).completion):
                results.append((completion, prompt, options))
                streams.remove(entry)
        for stream, *_ in streams:
            stream.close()
        assert_drains(llm)
    for completion, prompt, options in results:
        assert completion == reference.generate(prompt, **options)


@pytest.mark.slow
def test_after_warm_up_nothing_compiles(path):
    draw, compiled = random.Random(0), []

    def listen(event, seconds, **details):
        compiled.extend([event] if "compile" in event else [])

    with lamina.load(path, context=96, max_sequences=4, cache_bytes=2**15, spill_bytes=2**15) as llm:
        llm.warm_up()
        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            requests = [
                {"prompt": prompt, **options}
                for prompt, options in (random_request(draw) for _ in range(196))
            ]
            outs = llm.generate_batch([*requests, np.ones((3, 64))], max_tokens=2)
            outs += llm.score("hello", ["a", "b" * 80])
            llm.logits(random_ids(90))
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled
    assert not any(out.timings.compiling for out in outs)


def test_a_long_prompt_does_not_hold_up_a_decode(llm, monkeypatch):
    llm.clear_prefix_cache()
    limit_steps(llm, 16, monkeypatch)
    short, long = llm.generate_batch(["h", random_ids(400)], **SHORT)
    assert short.timings.total < long.timings.first_token


def test_real_interrupts_at_random_moments(llm, interruptible):
    draw, wanted = random.Random(0), llm.generate("h", **SHORT)
    prompts = [random_ids(size) for size in range(1, 300, 15)]
    calls = [
        lambda: llm.generate_batch(prompts, max_tokens=9),
        lambda: list(llm.stream("h", max_tokens=50)),
        lambda: llm.score_batch(zip(prompts, prompts, strict=True)),
        lambda: (llm.sequences.clear(), llm.decode(lamina.Batch(prompts[-1]))),
    ]
    for call in calls * 10:
        timer = threading.Timer(draw.uniform(0.001, 0.03), os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            while timer.is_alive():
                call()
            signal.raise_signal(signal.SIGINT)  # Python drops one that falls in a finalizer
        timer.join()
        assert llm.generate("h", **SHORT) == wanted
    llm.sequences.clear()
    assert_drains(llm)


def test_as_completed_is_lazy_and_a_bad_request_fails_alone(llm):
    messages = [{"role": "user", "content": "hi"}]
    first = [{"prompt": "h", "max_tokens": 60}, [999], messages, {"messages": messages, "top_k": -1}, {}]
    requests = itertools.chain(first, map(str, counter := itertools.count()))
    ended = llm.as_completed(requests, **SHORT)
    results = dict(itertools.takewhile(lambda result: result[0] != 0, ended))
    ended.close()
    assert len(results) > 16 and next(counter) < len(results) + 70
    assert [type(results[index]) for index in (1, 3, 4)] == [lamina.LaminaError] * 3
    assert (results[2], results[5]) == (llm.chat(messages, **SHORT), llm.generate("0", **SHORT))
    assert_drains(llm)


def test_errors_can_be_returned_in_place(llm, refused):
    blocked = {"prompt": "h", "choices": ["q"], "logit_bias": {ord("q"): -np.inf}}
    good, long, stuck = llm.generate_batch(["h", [1] * 2000, blocked], return_errors=True, **SHORT)
    assert (good, "2000" in str(long), "allow no token" in str(stuck)) == (
        llm.generate("h", **SHORT),
        True,
        True,
    )
    with refused("request 1", 2000):
        llm.generate_batch(["h", [1] * 2000])


def test_chat_batch_with_a_progress_bar(llm, capsys):
    chats = [[{"role": "user", "content": word}] for word in ("one", "two")]
    assert llm.chat_batch(chats, **SHORT) == [llm.chat(chat, **SHORT) for chat in chats]
    assert capsys.readouterr() == ("", "")
    llm.chat_batch(chats, progress=True, **SHORT)
    assert "2/2" in capsys.readouterr().err


def test_asyncio(llm, monkeypatch):
    async def last(prompt):
        return [piece async for piece in llm.astream(prompt, **SHORT)][-1].completion

    async def main():
        endless = asyncio.ensure_future(
            anext(
                piece
                async for piece in llm.astream("h", context_shift=True, ignore_eos=True)
                if piece.completion
            )
        )
        outs = await asyncio.gather(*map(last, "abc"))
        endless.cancel()
        return outs

    assert asyncio.run(main()) == llm.generate_batch(list("abc"), **SHORT)
    assert_drains(llm)


def test_streamed_samples(llm):
    pieces = list(llm.stream("h", n=3, **SHORT))
    for index, sample in enumerate(llm.generate("h", n=3, **SHORT)):
        own = [piece for piece in pieces if piece.index == index]
        assert (own[-1].completion, [x for piece in own for x in piece.logprobs]) == (sample, sample.logprobs)


def test_timings(path):
    with lamina.load(path, max_sequences=1) as llm:
        first, second = (out.timings for out in llm.generate_batch(["hello there", "h"], **SHORT))
    assert 0 < first.compiling < first.total < second.total
    assert first.token_seconds[-2] < second.queueing < second.first_token
    assert first.queueing + first.prefill + first.decode == pytest.approx(first.total)
    assert min(first.tokenizing, first.prefill, first.decode) > 0
