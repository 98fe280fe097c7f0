"""The batch API."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lamina
from lamina import Batch
from lamina import functional as F
from runtime.engines import Steps, assert_drains, random_ids
from tiny import write_tiny

A, B, C = random_ids(21), random_ids(7), random_ids(600)


@pytest.fixture
def llm(llm):
    yield llm
    llm.sequences.clear()
    assert_drains(llm)


def test_flagged_rows_come_in_the_order_given(llm):
    batch = Batch()
    for a, b in zip(A, B, strict=False):
        batch.add(b, sequences=5, logits=True).add(a, sequences={2}, logits=a == A[3])
    rows = [*llm.logits(B)]
    assert_array_equal(llm.decode(batch), [*rows[:4], llm.logits(A)[3], *rows[4:]])
    assert (list(llm.sequences), llm.sequences.tokens(2)) == ([2, 5], A[:7])


def test_what_is_missing_is_filled_in(llm):
    assert llm.decode(Batch()).shape == llm.decode(Batch().extend(A[:5], logits=False)).shape == (0, 272)
    logits = llm.decode(Batch(A[5:]).extend(B, sequences=1))
    assert_array_equal(logits, [llm.logits(A)[-1], llm.logits(B)[-1]])
    assert llm.sequences.positions(0) == list(range(21))


def test_a_batch_of_any_size(llm):
    logits = llm.decode(Batch().extend(C, logits=True).extend(C[:300], sequences=1, logits=True))
    assert_array_equal(logits, np.concatenate([llm.logits(C), llm.logits(C[:300])]))


def test_a_shared_token_is_computed_once(llm, monkeypatch):
    wanted = [llm.logits(A + ending)[-1] for ending in (B, [1], [1, 2])]
    steps = Steps(monkeypatch)
    batch = Batch(A, sequences=[0, 1, 2]).extend(B).add(1, sequences=[1, 2]).add(2, sequences=2)
    assert_array_equal(llm.decode(batch), wanted)
    assert steps.rows == len(batch)


def test_input_embeddings(llm):
    batch = Batch(A[:2]).extend(llm.model.embed(np.array(A[2:])))
    assert_array_equal(llm.decode(batch)[0], llm.logits(A)[-1])


def test_a_copy_and_its_source_go_their_own_ways(llm):
    llm.decode(Batch(A).extend(B, sequences=1))
    llm.sequences.copy(0, 1)
    llm.sequences.copy(0, 0)
    llm.sequences.trim(0, 18)
    logits = llm.decode(Batch(B).add(9, sequences=1))
    assert_array_equal(logits, [llm.logits(A[:18] + B)[-1], llm.logits([*A, 9])[-1]])


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """Its keys do not depend on earlier tokens, so an edited cache equals a fresh one."""
    path = write_tiny(tmp_path_factory.mktemp("m") / "one.gguf", layers=1)
    with lamina.load(path, precision="exact", context=128, max_sequences=2) as llm:
        yield llm


def last_logits(model, tokens, positions):
    runs = [
        F.Run(0, slot, [t], slot == len(tokens) - 1, p - slot)
        for slot, (t, p) in enumerate(zip(tokens, positions, strict=True))
    ]
    return jax.jit(F.forward)(model, model.empty_cache(8), F.MicroBatch.pack(runs, [range(8)], 128))[0][0]


def test_trimming_and_shifting(one_layer):
    sequences, tokens = one_layer.sequences, C[:50]
    one_layer.decode(Batch(tokens, sequences=[0, 1]))
    sequences.trim(0, 4, 24)
    sequences.shift(0, -15, start=24)
    positions = [*range(4), *range(9, 36)]
    logits = one_layer.decode(Batch([7]).add(7, sequences=1))
    assert sequences.positions(0) == positions
    wanted = last_logits(one_layer.model, [*tokens[:4], *tokens[24:], 7], positions)
    np.testing.assert_allclose(logits[0], wanted, atol=1e-4)
    assert_array_equal(logits[1], one_layer.logits([*tokens, 7])[-1])
    sequences.clear()


def test_self_extend_groups_all_but_the_last_two_windows(one_layer):
    tokens = C[:100]
    out = one_layer.generate(
        tokens[:70],
        max_tokens=31,
        self_extend=4,
        self_extend_window=16,
        temperature=0,
        logprobs=True,
        ignore_eos=True,
    )
    positions = [*(slot // 4 for slot in range(80)), *range(20, 40)]
    logits = last_logits(one_layer.model, (out.prompt_ids + out.token_ids)[:100], positions)
    assert out.logprobs[-1] == pytest.approx(float(jax.nn.log_softmax(logits).max()), abs=1e-4)


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        (Batch([1]).add(1, position=23), "entry 1: its position is 23, but the next in sequence 0 is 22"),
        (Batch().add(1, position=20), "entry 0: its position is 20"),
        (Batch().add(1, position=-1, sequences=3), "entry 0: its position -1"),
        (Batch([1], sequences=[0, 3]), "entry 0: sequences 0 and 3 cannot share it"),
        (Batch([1], sequences=3).add(2, sequences=4).add(3, sequences=[3, 4]), "entry 2: sequences 3 and 4"),
        (Batch([1]).add(1, sequences=16), "entry 1: the sequence id 16"),
        (Batch([1]).add(1, sequences=[]), "entry 1: it is in no sequence"),
        (Batch([1, 272]), "entry 1: token id 272"),
        (Batch([1, np.ones(3)]), "entry 1: an input embedding must have the shape (64,)"),
        (Batch([1] * 1004), "entry 1003: sequence 0 already fills the context"),
        ([1], "lamina.Batch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_batch_changes_nothing(llm, refused, batch, cause):
    llm.decode(Batch(A))
    with refused(cause):
        llm.decode(batch)
    assert (list(llm.sequences), llm.sequences.tokens(0)) == ([0], A)


def test_bad_edits(llm, refused):
    llm.decode(Batch(A))
    for edit, cause in [
        (lambda: llm.sequences.shift(0, -5, start=10), "in order"),
        (lambda: llm.sequences.shift(0, -1), "from 0"),
        (lambda: llm.sequences.trim(0, -1), "count from 0"),
        (lambda: llm.sequences.trim(0, 1.5), "integer"),
        (lambda: llm.sequences.copy(0, 99), "99"),
        (lambda: Batch([1, 2.5]), "entry 1"),
        (lambda: Batch("text"), "str"),
    ]:
        with refused(cause):
            edit()
    assert llm.sequences.positions(0) == list(range(21))


def test_a_full_cache(path, llm, refused):
    with lamina.load(path, context=96, cache_bytes=7 * llm.budget.page_bytes) as small:
        options = {"max_tokens": 40, "seed": 0, "ignore_eos": True}
        stream = small.stream(A, **options)
        next(stream)
        small.decode(Batch(C[:90]))
        with refused("taken up"):
            small.decode(Batch([1]).extend(A, sequences=1))
        with refused("taken up"):
            small.generate(A)
        assert_array_equal(small.decode(Batch([2]))[0], llm.logits([*C[:90], 2])[-1])
        stream.close()
        small.sequences.remove(0)
        assert small.generate(A, **options) == llm.generate(A, **options)
        assert_drains(small)


def test_a_batch_prints_as_a_table():
    assert repr(Batch([5], sequences=[1, 0]).add(np.ones(64), 7, logits=True)).splitlines() == [
        "Batch of 2",
        "entry          token  position  sequences  logits",
        "    0              5      next        0,1",
        "    1  embedding[64]         7          0     yes",
    ]
    assert len(repr(Batch(C)).splitlines()) == 43


@pytest.mark.parametrize(
    "options", [{"top_k": 9}, {"mirostat_tau": 3, "repetition_penalty": 2, "regex": "[a-z]{9,}"}]
)
def test_a_loop_by_hand_gives_what_generate_does(llm, options):
    sampler, batch = llm.sampler(A, seed=4, **options), Batch(A)
    for _ in range(8):
        batch = Batch([sampler.sample(llm.decode(batch))])
    assert sampler.token_ids == llm.generate(A, seed=4, max_tokens=8, ignore_eos=True, **options).token_ids


def test_a_sampler_is_not_bound_by_the_context_and_checks_its_input(path, refused):
    with lamina.load(path, context=16) as llm:
        sampler = llm.sampler(list(range(50)), repetition_penalty=2, temperature=0)
        assert sampler.sample(np.ones(len(llm.tokenizer))) == 50
        with refused("array of logits"):
            sampler.sample("abc")
    with refused("entry 0"):
        Batch().extend([1], position="a")
