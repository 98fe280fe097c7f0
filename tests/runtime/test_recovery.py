"""Whatever ends a request early, the engine goes on."""

import contextlib
import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lamina
from lamina.runtime.pools import Pools
from lamina.text.constraints.matcher import Matcher
from runtime.engines import Steps, assert_drains
from runtime.processes import HANG_SECONDS
from tiny import write_tiny

ENDLESS = {"ignore_eos": True}
SHORT = {"max_tokens": 40, "seed": 0, "logprobs": True, "ignore_eos": True}


@pytest.fixture
def steady(llm):
    """The engine must give after the test what it gave before, and hold no page."""
    before = llm.generate("h", **SHORT)
    assert_drains(llm)
    yield llm
    assert llm.generate("h", **SHORT) == before
    assert_drains(llm)


@pytest.mark.parametrize("leave", ["close", "drop"])
def test_leaving_a_stream_cancels_it(steady, monkeypatch, leave):
    left = threading.Event()
    steps = Steps(monkeypatch, at=5, action=lambda: left.wait(HANG_SECONDS))
    stream = steady.stream("h", **ENDLESS)
    next(stream)
    if leave == "close":
        stream.close()
    del stream
    left.set()
    assert_drains(steady)
    assert steps.count <= 5


@contextlib.contextmanager
def interrupted(monkeypatch, at):
    caught = threading.Event()

    def interrupt():
        time.sleep(0.2)  # Python misses a signal that comes just before a thread starts to wait
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        caught.wait(HANG_SECONDS)

    try:
        with pytest.raises(KeyboardInterrupt):
            yield Steps(monkeypatch, at=at, action=interrupt)
    finally:
        caught.set()


def test_an_interrupt_cancels_the_batch(steady, monkeypatch, interruptible):
    with interrupted(monkeypatch, at=5) as steps:
        steady.generate_batch(["h"] * 20, **ENDLESS)
    assert_drains(steady)
    assert steps.count == 5


def test_an_interrupt_in_the_last_step_of_a_decode_changes_nothing(llm, monkeypatch, interruptible):
    llm.decode(lamina.Batch([1, 2]))
    with interrupted(monkeypatch, at=1):
        llm.decode(lamina.Batch([3, 4]))
    assert llm.sequences.tokens(0) == [1, 2]
    np.testing.assert_array_equal(llm.decode(lamina.Batch([3, 4]))[-1], llm.logits([1, 2, 3, 4])[-1])
    llm.sequences.clear()
    assert_drains(llm)


@pytest.mark.parametrize("at", [1, 5])
def test_a_failed_step_fails_its_requests(steady, monkeypatch, at):
    def fail():
        for array in steady._engine.programs.cache:
            array.delete()
        raise RuntimeError("out of memory")

    Steps(monkeypatch, at, fail)
    with pytest.raises(RuntimeError, match="out of memory"):
        steady.generate_batch(["h", "i"], **ENDLESS)


class Panic(BaseException):
    """As pyo3 raises."""


@pytest.mark.parametrize(("method", "fault"), [("mask", KeyError), ("accept", Panic)])
def test_any_fault_in_a_grammar_fails_its_request_alone(steady, monkeypatch, method, fault):
    def fail(*arguments):
        raise fault("odd")

    monkeypatch.setattr(Matcher, method, fail)
    bad, good = steady.generate_batch([{"prompt": "h", "regex": "a+"}, "i"], return_errors=True, **SHORT)
    assert isinstance(bad, Exception) and "odd" in str(bad)
    assert good == steady.generate("i", **SHORT)


def test_a_failure_while_seating_loses_no_request(steady, monkeypatch):
    adopt, calls = Pools.adopt, itertools.count()
    monkeypatch.setattr(Pools, "adopt", lambda *given: 1 / 0 if next(calls) == 1 else adopt(*given))
    prompts = ["123456789", "123456780", "z"]  # the second is put off, to copy the first one's page
    results = steady.generate_batch(prompts, return_errors=True, **SHORT)
    assert [type(result) for result in results] == [ZeroDivisionError, lamina.Completion, ZeroDivisionError]


def test_a_nan_weight_is_an_error_not_a_run_of_zeros(tmp_path, refused):
    def edit(tensors):
        tensors["blk.0.ffn_norm.weight"][3] = np.nan

    with lamina.load(write_tiny(tmp_path / "nan.gguf", type="Q8_0", edit=edit)) as llm:
        for call in (llm.generate, llm.logits, lambda prompt: next(llm.stream(prompt, temperature=0))):
            with refused("nan.gguf", "not finite", "inspect --check"):
                call("h")


@pytest.mark.parametrize("implementation", [None, pytest.param("xla", marks=pytest.mark.slow)])
def test_a_nan_request_spoils_neither_its_neighbour_nor_its_pages(tmp_path, refused, implementation):
    def edit(tensors):
        tensors["token_embd.weight"][0] = np.nan
        tensors["output.weight"][0] = 0

    path = write_tiny(tmp_path / "nan.gguf", type="F16", edit=edit)
    options = SHORT | {"top_k": 5}
    with lamina.load(path, context=64, max_sequences=2, implementation=implementation) as llm:
        wanted = llm.generate("h", **options)
        with refused("not finite"):
            llm.generate_batch([[0] * 32] * 2)
        assert llm.generate("h", **options) == wanted
        with pytest.raises(lamina.LaminaError, match="not finite") as caught:
            llm.generate_batch([[0], "h"], **options)
        assert caught.value.results == [caught.value, wanted]
        assert_drains(llm)


def test_use_after_close(path, refused):
    with lamina.load(path) as llm:
        unstarted = llm.stream("h")
    llm.close()
    for use in (
        lambda: llm.generate("h"),
        lambda: llm.generate("h", max_tokens=0),
        lambda: llm.logits([1]),
        lambda: next(unstarted),
        lambda: llm.model,
    ):
        with refused(path.name, "closed"):
            use()


def test_close_while_requests_run_and_wait(path, monkeypatch, refused):
    llm = lamina.load(path)

    def wait_for_close():
        while not llm._engine.closed:
            time.sleep(0.001)

    steps = Steps(monkeypatch, at=3, action=wait_for_close)
    with ThreadPoolExecutor(2) as workers:
        running = workers.submit(llm.generate, "h", **ENDLESS)
        assert steps.reached.wait(HANG_SECONDS)
        waiting = workers.submit(llm.generate, "i", **ENDLESS)
        llm.close()
        for call in (running, waiting):
            with refused("closed"):
                call.result(HANG_SECONDS)


def test_a_stream_keeps_its_model_alive(path, llm):
    pieces = list(lamina.load(path).stream("h", **SHORT))
    assert pieces[-1].completion == llm.generate("h", **SHORT)
