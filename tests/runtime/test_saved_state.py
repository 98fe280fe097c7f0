import numpy as np
import pytest

import lamina
from lamina import Batch
from runtime.engines import Steps, assert_drains, random_ids
from tiny import write_tiny

PROMPT = random_ids(37)
COMMON = {"seed": 5, "logprobs": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def pair(path):
    with lamina.load(path, context=64) as one, lamina.load(path, context=64, threads=1) as other:
        yield one, other
        assert_drains(one)
        assert_drains(other)


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.9},
        {
            "mirostat_tau": 4,
            "presence_penalty": 1,
            "top_logprobs": 2,
            "prompt_logprobs": True,
            "logit_bias": {7: -np.inf},
        },
        {"regex": "[a-c]{99}", "banned": ["ab", "cc", "bba"], "stop": "zz"},
        {"keep": 3, "max_tokens": 40},
        {"self_extend": 2, "self_extend_window": 8},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_restored_completion_goes_on_as_if_it_never_stopped(pair, tmp_path, options):
    (one, other), options = pair, {"max_tokens": 12, "context_shift": True} | COMMON | options
    whole = one.generate(PROMPT, **options | {"max_tokens": options["max_tokens"] + 30})
    first = one.generate(PROMPT, **options)
    one.clear_prefix_cache()
    other.clear_prefix_cache()
    one.save(first, tmp_path / "state")
    restored = other.restore(tmp_path / "state")
    assert (restored, restored.timings) == (first, first.timings)
    resumed = other.resume(restored, max_tokens=30)
    assert resumed == whole == one.resume(first, 30)
    assert resumed.timings.reused_tokens >= (0 if "self_extend" in options else 45)


def test_a_chat_resumes(pair, tmp_path):
    messages = [{"role": "user", "content": "hi"}]
    pair[0].save(pair[0].chat(messages, max_tokens=3, **COMMON), tmp_path / "chat")
    assert pair[1].resume(pair[1].restore(tmp_path / "chat"), 4) == pair[0].chat(
        messages, max_tokens=7, **COMMON
    )


@pytest.mark.parametrize("options", [{"implementation": "xla"}, {"precision": "exact"}, {"kv_cache": "q8_0"}])
@pytest.mark.slow
def test_another_back_end_opens_it_and_keeps_it_to_itself(path, pair, tmp_path, monkeypatch, options):
    first = pair[0].generate(PROMPT, max_tokens=4, temperature=0, **COMMON)
    pair[0].save(first, tmp_path / "state")
    wanted = pair[0].resume(first, 1).logprobs
    with lamina.load(path, context=64, **options) as other:
        restored, steps = other.restore(tmp_path / "state"), Steps(monkeypatch)
        assert other.resume(restored, 1).logprobs == pytest.approx(wanted, abs=0.1)
        assert steps.rows == 1
        assert other.generate(PROMPT, max_tokens=1).timings.reused_tokens == 0


def test_a_sequence_keeps_its_edits(pair, tmp_path):
    one, other = pair
    one.decode(Batch(PROMPT).add(np.ones(64)))
    one.sequences.trim(0, 3, 9)
    one.sequences.shift(0, 100, start=20)
    for sequence in (0, 1):  # the second is empty
        one.sequences.save(sequence, tmp_path / "sequence")
        other.sequences.restore(7, tmp_path / "sequence")
        assert other.sequences.positions(7) == one.sequences.positions(sequence)
        np.testing.assert_array_equal(other.decode(Batch([1], 7)), one.decode(Batch([1], sequence)))
    one.sequences.clear()
    other.sequences.clear()


def test_what_is_refused(path, pair, tmp_path, refused):
    llm, state = pair[0], tmp_path / "state"
    llm.save(llm.generate(PROMPT, max_tokens=1, **COMMON), state)
    with lamina.load(write_tiny(tmp_path / "b.gguf", type="Q8_0", seed=1)) as other, refused("another model"):
        other.restore(state)
    with lamina.load(path, context=16) as short, refused(37, 16):
        short.restore(state)
    with refused("completion"):
        llm.sequences.restore(0, state)
    with refused("has ended"):
        llm.resume(llm.generate("h", choices=["a"]))
    with refused("input embeddings"):
        llm.save(llm.generate(np.ones((2, 64)), max_tokens=1), state)
    largest = max((file for file in state.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-1])
    with refused("damaged"):
        llm.restore(state)
