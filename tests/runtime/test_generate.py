import itertools

import numpy as np
import pytest

import lamina
from tiny import EOS, IM_END, TOKENS, write_tiny

GIRAFFE = "é 🦒語"  # no byte comes twice


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """After `>` it says GIRAFFE and EOS, and after a newline it says `ok` and ends its turn."""

    def edit(tensors):
        for name, values in tensors.items():
            values[:] = "norm" in name
        scripts = [[*f">{GIRAFFE}".encode(), EOS, ord("!"), ord("!")], [*b"\nok", IM_END]]
        for axis, (token, following) in enumerate(pair for s in scripts for pair in itertools.pairwise(s)):
            tensors["token_embd.weight"][token, axis] = 1
            tensors["output.weight"][following, axis] = 10

    with lamina.load(write_tiny(tmp_path_factory.mktemp("m") / "tiny.gguf", type="Q8_0", edit=edit)) as llm:
        yield llm


def test_eos(scripted):
    out = scripted.generate(">")
    assert (out.text, out.token_ids, out.stop_reason) == (GIRAFFE, [*GIRAFFE.encode(), EOS], "eos")
    assert (out.prompt_ids, out.logprobs, str(out)) == ([ord(">")], None, GIRAFFE)
    assert len(out.timings.token_seconds) == len(out.token_ids)


def test_eos_as_the_last_allowed_token(scripted):
    assert scripted.generate(">", max_tokens=len(GIRAFFE.encode()) + 1).stop_reason == "eos"


def test_ignore_eos(scripted):
    out = scripted.generate(">", ignore_eos=True, max_tokens=13)
    assert (out.text, out.token_ids[10], out.stop_reason) == (f"{GIRAFFE}!!", EOS, "length")


def test_chat_ends_with_its_turn(scripted):
    messages = [{"role": "user", "content": "hi"}]
    out = scripted.chat(messages)
    assert (out.text, out.token_ids[-1], out.stop_reason) == ("ok", IM_END, "turn")
    assert out.prompt_ids == scripted.tokenizer.apply_chat(messages)


@pytest.mark.parametrize("max_tokens", range(13))
def test_stream_equals_generate_wherever_it_is_cut(scripted, max_tokens):
    options = {"max_tokens": max_tokens, "seed": 0, "logprobs": True}
    out, pieces = scripted.generate(">", **options), list(scripted.stream(">", **options))
    assert out.text == GIRAFFE.encode()[:max_tokens].decode(errors="replace")
    assert out.stop_reason == ("length" if max_tokens <= 10 else "eos")
    assert [piece.completion for piece in pieces] == [None] * (len(pieces) - 1) + [out]
    assert "".join(piece.text for piece in pieces) == out.text
    assert [token for piece in pieces for token in piece.token_ids] == out.token_ids
    assert not any("\ufffd" in piece.text for piece in pieces[:-1])


def test_no_tokens_and_no_prompts(llm):
    out = llm.generate("h", max_tokens=0, logprobs=True)
    assert (out.text, out.token_ids, out.logprobs, out.stop_reason) == ("", [], [], "length")
    assert out.timings.decode_rate is None
    assert llm.generate_batch([]) == []


def test_seeds(llm):
    def ids(**options):
        return tuple(llm.generate("h", max_tokens=24, ignore_eos=True, **options).token_ids)

    assert ids(seed=1) == ids(seed=np.int64(1))
    assert len({ids(seed=seed) for seed in (0, 1, 2**32, 2**64 - 1)}) == 4
    assert ids(seed=1, temperature=0) == ids(seed=2, temperature=0) == ids(top_k=1) == ids(top_p=1e-9)


def test_a_drawn_seed_is_recorded(llm):
    outs = llm.generate_batch(["h", "h"], max_tokens=24, ignore_eos=True)
    assert outs[0].token_ids != outs[1].token_ids
    assert [llm.generate("h", **vars(out.settings)) for out in outs] == outs


def test_logprobs_are_the_models_own(llm):
    out = llm.generate("h", max_tokens=15, temperature=3, top_k=9, seed=0, logprobs=True, ignore_eos=True)
    logits = llm.logits(out.prompt_ids + out.token_ids)
    assert (logits.shape, logits.dtype) == ((16, len(TOKENS)), np.float32)
    wanted = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    np.testing.assert_allclose(out.logprobs, wanted[np.arange(15), out.token_ids], atol=1e-5)


def test_every_form_of_prompt(llm):
    prompts = iter(["h", [104], (104,), np.array([104], np.uint8), range(104, 105)])
    first, *others = llm.generate_batch(prompts, max_tokens=4, seed=0)
    assert others == [first] * 4


def test_the_context_is_never_cut_silently(path, refused):
    with lamina.load(path, context=128) as llm:
        for call in (llm.generate, llm.stream, llm.logits):
            with refused(path.name, 200, 128):
                call([5] * 200)
        for size in (120, 128):
            out = llm.generate([5] * size, ignore_eos=True, max_tokens=50)
            assert (len(out.prompt_ids), len(out.token_ids), out.stop_reason) == (size, 128 - size, "length")


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([1, len(TOKENS)], len(TOKENS)),
        ([-1], -1),
        ([2**70], 2**70),
        ([1.5], "float"),
        (["a"], "str"),
        ([[1, 2]], "list"),
        (np.zeros((2, 2), int), "list"),
        (np.zeros((2, 3)), "(64,)"),
        (np.full((2, 64), np.nan), "NaN"),
        (b"hello", "bytes"),
        (None, "None"),
        (5, "int"),
        ("", "empty"),
        ([], "empty"),
        ("\ud800", "U+D800"),
    ],
    ids=ascii,
)
def test_bad_prompt(llm, refused, prompt, cause):
    for call in (llm.generate, llm.stream, llm.logits, lambda bad: llm.generate_batch(["h", bad])):
        with refused(cause):
            call(prompt)


@pytest.mark.parametrize("prompts", ["hello", None])
def test_a_batch_must_be_a_list(llm, refused, prompts):
    with refused("list of prompts"):
        llm.generate_batch(prompts)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_tokens": [-1, 1.5, "many"],
        "temperature": [-1, np.nan, np.inf, None, np.ones((2, 2))],
        "top_k": [-1, 2**31],
        "top_p": [0, 1.1, np.nan],
        "seed": [-1, 2**64],
        "logprobs": [5],
        "colour": ["red"],
    }.items(),
)
def test_bad_generate_option(llm, refused, name, values):
    for call, value in itertools.product((llm.generate, llm.stream), values):
        with refused(name):
            call("h", **{name: value})


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "context": [0, 2**40],
        "max_sequences": [0, 10**6],
        "cache_bytes": [0, 1000],
        "precision": ["half"],
        "quantize": ["Q4_K_M", 8],
        "threads": [0, 10**6],
        "implementation": ["cuda"],
        "overrides": ["a=1", {1: 2}, {"llama": {1: 2}}],
    }.items(),
)
def test_bad_load_option(path, refused, name, values):
    for value in values:
        with refused(name.removesuffix("s")):
            lamina.load(path, **{name: value})


def test_a_misspelt_option_gets_a_hint(llm, refused):
    with refused("did you mean max_tokens"):
        llm.generate("h", max_token=1)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_cache_larger_than_memory(path, refused, implementation):
    with refused(path.name, "bytes", 2**24):
        lamina.load(path, context=2**24, max_sequences=4096, cache_bytes=2**62, implementation=implementation)
