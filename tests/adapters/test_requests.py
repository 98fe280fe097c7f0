"""Adapters chosen for each request: in one batch, beside the prefix cache, and across saves."""

import gc
import json

import jax
import numpy as np
import pytest

import lamina
from adapter_cases import random_control, random_lora
from lamina.cli import main
from lamina.research import LoRA
from runtime.engines import assert_drains, random_ids
from tiny import write_tiny

PROMPT = random_ids(70)
SAMPLED = {"max_tokens": 6, "seed": 1, "ignore_eos": True, "logprobs": True}


def cold(llm, **options):
    llm.clear_prefix_cache()
    return llm.generate(PROMPT, **SAMPLED | options).logprobs


def test_the_prefix_cache_tells_adapters_apart(llm):
    llm.adapters.update(
        {name: random_lora(llm, seed, ["attn_k", "attn_v"]) for seed, name in enumerate("ab")}
    )
    choices = ["a", "b", None, "a:0.5"]
    expected = [cold(llm, lora=choice) for choice in choices]
    assert len({tuple(logprobs) for logprobs in expected}) == 4
    llm.clear_prefix_cache()
    for reused in (0, 69):
        outs = [llm.generate(PROMPT, lora=choice, **SAMPLED) for choice in choices]
        assert [out.logprobs for out in outs] == expected
        assert {out.timings.reused_tokens for out in outs} == {reused}
    llm.adapters["a"] = llm.adapters["b"]
    assert llm.generate(PROMPT, lora="a", **SAMPLED).logprobs == expected[1]


@pytest.mark.parametrize("implementation", [None, pytest.param("xla", marks=pytest.mark.slow)])
def test_the_same_bits_in_any_company(tmp_path, implementation):
    path = write_tiny(tmp_path / "tiny.gguf", type="Q4_0")
    with lamina.load(path, implementation=implementation, max_sequences=4) as llm:
        a, b, mood = random_lora(llm, 1), random_lora(llm, 2, ["attn_q"], rank=12), random_control(llm, 3)
        choices = [
            {},
            {"lora": a},
            {"lora": [(b, 2), a]},
            {"control": (mood, -1)},
            {},
            {"lora": a, "control": mood},
        ]
        alone = [cold(llm, **choice) for choice in choices]
        llm.adapters["unused"] = random_lora(llm, 4)
        llm.clear_prefix_cache()
        together = llm.generate_batch([{"prompt": PROMPT, **choice} for choice in choices], **SAMPLED)
        assert [out.logprobs for out in together] == alone
        assert_drains(llm)


def test_every_way_to_choose_agrees(llm):
    llm.adapters["a"] = lora = random_lora(llm, 1)
    forms = ["a:0.5", ["a:.5"], ("a", 0.5), [("a", 0.5)], {"a": 0.5}, (lora, 0.5), {lora: np.float32(0.5)}]
    assert len({tuple(cold(llm, lora=form)) for form in forms}) == 1
    assert cold(llm, lora="a:0") == cold(llm, lora=[]) == cold(llm) != cold(llm, lora="a")


def test_an_adapter_that_is_given_twice_counts_twice(llm):
    llm.adapters["a"] = lora = random_lora(llm, 1)
    forms = ["a:3", ["a", "a:2"], [lora, (lora, 2)], {lora: 1, random_lora(llm, 1): 2}]
    assert len({tuple(cold(llm, lora=form)) for form in forms}) == 1


def test_a_research_run_takes_every_form(llm, refused):
    llm.adapters["a"] = a = random_lora(llm, 1, ["blk.1.attn_q"])
    b, mood, ids = random_lora(llm, 2, ["blk.0.attn_q"]), random_control(llm, 3), PROMPT[:16]
    expected = llm.model(ids, lora=[a, b], control=(mood.only(1), 0.5))
    for lora in ["a", b], (a, b), {"a": 1, b: 1}:
        logits = lamina.research.run(llm, ids, lora=lora, control=(mood, (0.5, 1, 1))).logits
        np.testing.assert_allclose(logits, expected, atol=1e-4)
    with refused("scale"):
        lamina.research.run(llm, ids, lora=(a, np.nan))


@pytest.mark.slow
def test_a_name_goes_with_an_adapter_that_is_differentiated(llm):
    llm.adapters["a"] = a = random_lora(llm, 1)
    b, ids = random_lora(llm, 2), PROMPT[:9]
    slope = jax.grad(lambda scale: lamina.research.run(llm, ids, lora=["a", (b, scale)]).logits[-1, 9])
    expected = jax.grad(lambda scale: llm.model(ids, lora=[a, (b, scale)])[-1, 9])
    np.testing.assert_allclose(slope(0.5), expected(0.5), rtol=1e-3)


def test_new_values_beside_an_adapter_of_other_shapes_compile_nothing(llm):
    compiling = []
    for seed in range(8):
        llm.adapters.update(a=random_lora(llm, seed, ["attn_q"]), b=random_lora(llm, seed, ["attn_v"]))
        compiling.append(llm.generate([seed], lora="a", max_tokens=1).timings.compiling)
    assert compiling[1:] == [0] * 7


def test_an_object_leaves_the_programs_of_named_adapters_in_use(llm):
    llm.adapters["a"] = random_lora(llm, 1, ["blk.0.attn_k"])
    cold(llm, lora="a", max_tokens=1)
    llm.generate([3], lora=random_lora(llm, 2, ["blk.1.attn_k"]), max_tokens=1)
    assert llm.generate(PROMPT[::-1], lora="a", max_tokens=1).timings.compiling == 0


def test_new_values_compile_nothing_and_old_ones_are_freed(llm):
    outs = [llm.generate([seed], lora=random_lora(llm, seed), max_tokens=2) for seed in range(4)]
    assert [out.timings.compiling for out in outs[1:]] == [0] * 3
    gc.collect()
    assert len(llm.adapters._by_digest) <= 1


def test_an_object_is_read_when_it_is_given(llm):
    lora = random_lora(llm, 1)
    before = cold(llm, lora=lora)
    llm.adapters["a"] = lora
    lora.matrices["blk.0.attn_v.weight"].b[:] *= 2
    assert llm.generate(PROMPT, lora=lora, **SAMPLED).logprobs != before == cold(llm, lora="a")


def test_a_request_keeps_its_adapter_when_the_name_is_replaced(llm):
    llm.adapters["a"] = random_lora(llm, 1)
    expected = cold(llm, lora="a", max_tokens=200)
    pieces = llm.stream(PROMPT, lora="a", **SAMPLED | {"max_tokens": 200})
    next(pieces)
    llm.adapters["a"] = random_lora(llm, 2)
    assert list(pieces)[-1].completion.logprobs == expected


def test_saving_and_resuming(tiny, llm, refused, tmp_path):
    llm.adapters["a"] = lora = random_lora(llm, 1)
    whole = cold(llm, lora="a", max_tokens=10)
    named, unnamed = (llm.generate(PROMPT, lora=given, **SAMPLED) for given in ("a", lora))
    llm.save(unnamed, tmp_path / "saved")
    llm.adapters["a"] = random_lora(llm, 2)
    with refused("other values"):
        llm.resume(named)
    with lamina.load(tiny[0], precision="exact") as other:
        restored = other.restore(tmp_path / "saved")
        assert other.generate(PROMPT, **SAMPLED).logprobs == cold(llm)
        with refused("the object that was given is not in llm.adapters", "under any name"):
            other.resume(restored)
        other.adapters["any"] = lora
        resumed = other.resume(restored, 4)
        assert (resumed.logprobs, resumed.timings.reused_tokens) == (whole, 75)


def test_defaults_reach_every_call(tiny, llm, tmp_path):
    lora, control = random_lora(llm, 1), random_control(llm, 2).only(1)
    lora.save(tmp_path / "a.gguf")
    control.save(tmp_path / "mood.gguf")
    options = {"adapters": {"a": tmp_path / "a.gguf"}, "default_lora": "a:2"}
    expected = llm.logits(PROMPT, lora=(lora, 2), control=control)
    with lamina.load(tiny[0], precision="exact", default_control=tmp_path / "mood.gguf", **options) as other:
        assert isinstance(other.adapters["a"], LoRA)
        np.testing.assert_array_equal(other.logits(PROMPT), expected)
        np.testing.assert_array_equal(other.decode(lamina.Batch(PROMPT)), expected[-1:])
        np.testing.assert_allclose(lamina.research.run(other, PROMPT).logits, expected, atol=1e-4)
        assert other.score("a", ["bc"]) == llm.score("a", ["bc"], lora=(lora, 2), control=control)
        assert cold(other) == cold(llm, lora=(lora, 2), control=control)
        assert cold(other, lora=[], control=[]) == cold(llm)


@pytest.mark.parametrize("name", ["generate", "chat"])
def test_the_command_takes_paths(tiny, llm, tmp_path, capsys, name):
    (lora := random_lora(llm, 1)).save(tmp_path / "a.gguf")
    flags = ["--precision=exact", "--max-tokens=4", "--seed=1", "--logprobs", "--json"]
    main([name, str(tiny[0]), "hello", "--lora", f"{tmp_path}/a.gguf:0.5", *flags])
    prompt = "hello" if name == "generate" else [{"role": "user", "content": "hello"}]
    expected = getattr(llm, name)(prompt, lora=(lora, 0.5), max_tokens=4, seed=1, logprobs=True)
    assert json.loads(capsys.readouterr().out)["logprobs"] == expected.logprobs


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lora": "b"}, ["'b'", "['a', 'mood']"]),
        ({"lora": "mood"}, ["pass it as control"]),
        ({"control": "a"}, ["pass it as lora"]),
        ({"lora": "a:nan"}, ["scale"]),
        ({"lora": {"a": "much"}}, ["needs a scale"]),
        ({"lora": "a@0-1"}, ["only a control vector"]),
        ({"control": "mood@1-2"}, ["layer 2", "0 to 1"]),
        ({"control": "mood@1-0"}, ["backwards"]),
        ({"lora": 3}, ["lora"]),
        ({"loras": "a"}, ["did you mean lora"]),
    ],
)
def test_a_bad_choice_is_named(llm, refused, options, words):
    llm.adapters.update(a=random_lora(llm, 1), mood=random_control(llm, 1))
    for call in (llm.generate, llm.logits):
        with refused(*words):
            call(PROMPT, **options)


def test_a_bad_adapter_is_refused_and_changes_nothing(llm, refused, tmp_path):
    broken, foreign = random_lora(llm, 1), random_lora(write_tiny(tmp_path / "wide.gguf", width=128), 1)
    broken.matrices["output.weight"].a[0, 0] = np.inf
    for name, given, word in [
        ("a", broken, "infinity"),
        ("a", foreign, "another base"),
        ("a", tmp_path / "wide.gguf", "not a LoRA"),
        ("a", tmp_path / "none.gguf", "none.gguf"),
        ("a", 3, "int"),
        ("a:1", random_lora(llm, 1), ":SCALE"),
    ]:
        with refused(word):
            llm.adapters[name] = given
    assert not llm.adapters
