"""Past the context."""

import pytest

import lamina
from runtime.engines import assert_drains, random_ids

GREEDY = {"temperature": 0, "logprobs": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def small(path):
    with lamina.load(path, context=64) as llm:
        yield llm
        assert_drains(llm)


@pytest.mark.parametrize(("length", "keep"), [(20, 4), (64, 0), (30, None)])
def test_a_shift_goes_on_from_the_shorter_text(small, length, keep):
    prompt = random_ids(length)
    out = small.generate(prompt, max_tokens=150, context_shift=True, keep=keep, **GREEDY)
    keep, view, logprobs, dropped = 16 if keep is None else keep, prompt, [], 0
    while len(logprobs) < 150:
        if len(view) == 64:
            view, dropped = view[:keep] + view[keep + (64 - keep) // 2 :], dropped + (64 - keep) // 2
        part = small.generate(view, max_tokens=150 - len(logprobs), **GREEDY)
        view, logprobs = view + part.token_ids, logprobs + part.logprobs
    assert (out.logprobs, out.dropped, out.stop_reason) == (logprobs, (keep, keep + dropped), "length")


def test_the_middle_of_a_long_prompt_is_dropped(small):
    prompt = random_ids(200)
    out = small.generate(prompt, max_tokens=10, truncate_prompt=True, keep=5, **GREEDY)
    assert (out.prompt_ids, out.dropped) == (prompt, (5, 151))
    assert out.logprobs == small.generate(prompt[:5] + prompt[151:], **GREEDY).logprobs
    assert small.generate(prompt[:63], truncate_prompt=True).dropped is None


def test_what_cannot_be_done_is_refused(small, refused):
    with refused(200, 64):
        small.generate(random_ids(200), context_shift=True)
    with refused("keep=60"):
        small.generate("h", context_shift=True, keep=60)
    with refused("prompt_logprobs"):
        small.generate(random_ids(200), truncate_prompt=True, prompt_logprobs=True)


def test_a_shift_does_not_make_the_kept_prompt_count_as_output(small, monkeypatch):
    counted = []

    def penalties(options, tokens, generated, tokenizer):
        counted.append(tokens[: len(tokens) - generated])
        return {}, 0

    monkeypatch.setattr("lamina.runtime.sampling.sampler.penalties", penalties)
    options = {"context_shift": True, "max_tokens": 2 * small.context, "ignore_eos": True}
    assert small.generate([7, 8, 9], presence_penalty=1, keep=2, **options).dropped
    assert {tuple(prompt) for prompt in counted} == {(7, 8, 9), (7, 8)}
