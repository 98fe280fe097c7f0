"""The cache's types, and editing it by slot."""

import json

import jax
import numpy as np
import pytest

import lamina_ops as ops
from lamina.cli import main
from lamina.functional import Decoder, MicroBatch, Run, forward, load_model
from models.passes import IDS, cached, reference
from runtime.processes import run_python

MIXED = "q8_0/q4_0,1=bf16/f16"
YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0, "llama.rope.dimension_count": 32}

move, take, put = (jax.jit(method) for method in (Decoder.move, Decoder.take_slots, Decoder.put_slots))


@pytest.fixture(scope="module")
def path(make_tiny):
    return make_tiny(head_size=40, metadata=YARN)[0]


def filled(model, ids):
    """The second of two pages holds the ids."""
    return jax.jit(forward)(model, model.empty_cache(2), MicroBatch.pack([Run(0, 0, ids)], [[1]]))[1]


def decoded(encoded):
    return np.asarray(ops.Encoding.of(encoded).decode(encoded, 40))


def assert_same_bits(actual, expected):
    actual, expected = (jax.tree.map(lambda x: np.asarray(x).tobytes(), tree) for tree in (actual, expected))
    assert actual == expected


def rows(taken, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], taken)


@pytest.mark.parametrize(
    ("type", "bound"), [pytest.param("f32", 1e-5, marks=pytest.mark.slow), (MIXED, 0.02)]
)
def test_a_shifted_key_is_the_key_computed_at_its_new_position(path, type, bound):
    model = load_model(path, kv_cache=type)
    cache, slots = filled(model, [7] * 16), np.arange(32)  # in layer 0, only RoPE tells their keys apart
    sources, targets, shifts = np.array(
        [(18, 0, 9), (31, 1, -14), (20, 21, 0), (21, 20, 0), (-1, 22, 0), (23, -1, 5)]
    ).T
    before, after = (
        take(model, cache, slots),
        take(model, move(model, cache, sources, targets, shifts), slots),
    )
    moved, computed = decoded(after[0]["keys"])[:2], decoded(before[0]["keys"])[[27, 17]]
    assert np.linalg.norm(moved - computed) < bound * np.linalg.norm(computed)
    assert_same_bits(rows(after, slots[2:]), rows(before, np.r_[2:20, 21, 20, 22:32]))
    assert_same_bits(rows(after[0]["values"], [0, 1]), rows(before[0]["values"], [18, 31]))


def test_slots_are_put_back_as_they_were_or_converted(path):
    model, exact, slots = load_model(path, kv_cache=MIXED), load_model(path, kv_cache="f32"), np.arange(32)
    cache = filled(model, IDS[:16])
    taken = jax.device_get(take(model, cache, slots))
    assert_same_bits(put(model, model.empty_cache(2), slots, taken), cache)

    widened = take(exact, put(exact, exact.empty_cache(2), slots, taken), slots)
    for part in "keys", "values":
        np.testing.assert_allclose(widened[0][part]["f32"], decoded(taken[0][part]), atol=1e-6)
    with pytest.raises(ValueError, match="are stored as"):
        model.put_slots(cache, slots, jax.tree.map(lambda x: x[:, :1], taken))


def test_edits_need_no_copy_of_the_pool(path):
    model, slots = load_model(path, kv_cache=MIXED), np.arange(4)
    cache = jax.eval_shape(lambda: model.empty_cache(1 << 14))

    def edit(cache):
        cache = model.move(cache, slots, slots + 1, slots)
        return model.put_slots(cache, slots, model.take_slots(cache, slots + 1))

    memory = jax.jit(edit, donate_argnums=0).lower(cache).compile().memory_analysis()
    assert memory.temp_size_in_bytes < min(x.size for x in jax.tree.leaves(cache)) / 10


@pytest.mark.slow
def test_a_mesh_takes_puts_and_moves_what_one_device_does(path):
    code = f"""
        import sys, jax, numpy as np
        from lamina.functional import Decoder, load_model

        def edited(mesh):
            def edit(model, taken):
                cache = model.put_slots(model.empty_cache(2), np.array([3, 20, -1]), taken)
                cache = model.move(cache, np.array([3, 20]), np.array([20, 5]), np.array([0, 4]))
                return model.take_slots(cache, np.array([3, 20, 5]))

            k, v = np.random.default_rng(0).standard_normal((2, 3, 2, 40), np.float32)
            taken = [dict(keys=dict(f32=k), values=dict(f32=v))] * 2
            model = load_model(sys.argv[1], kv_cache="{MIXED}", mesh=mesh)
            return jax.device_get(jax.jit(edit)(model, taken))

        for mesh in dict(tensor=2, data=2), dict(tensor=4):  # on 4 shards, each key head is held twice
            np.testing.assert_equal(edited(mesh), edited(None))
    """
    run_python(code, path, JAX_NUM_CPU_DEVICES=4)


@pytest.mark.slow
def test_a_q8_0_cache_gives_nearly_the_exact_logits(make_tiny):
    file, tensors = make_tiny(head_size=32)
    logits, expected = (
        cached(load_model(file, kv_cache="q8_0"), IDS[:20], 19),
        reference(tensors, IDS[:20], 32),
    )
    assert 1e-3 < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 0.02


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"precision": "exact"}, "f32 f32 f32 f32"),
        ({"kv_cache": "bf16", "precision": "exact"}, "bf16 bf16 bf16 bf16"),
        ({"kv_cache": "1=Q8_0/bf16"}, "f16 f16 q8_0_hadamard bf16"),
        ({"kv_cache": "f32, 0-1=q4_0, 0=f16/q8_0", "kv_hadamard": False}, "f16 q8_0 q4_0 q4_0"),
    ],
)
def test_later_rules_replace_earlier_ones(path, options, expected):
    model = load_model(path, **options)
    cache = jax.eval_shape(lambda: model.empty_cache(1))
    assert [encoding.name for pages in cache for encoding in pages.encodings] == expected.split()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("q5_0", "'q5_0' is not among f32, f16, bf16, q8_0, q4_0"),
        ("f16/{int8}", "'{int8}' is not among"),
        ("q8_0,1-2=f16", "layer 2, but the layers are 0 to 1"),
        ("1-0=f16", "backwards"),
        ("q8_0,q4_0", "KEYS/VALUES"),
        ("keys=q8_0", "not of the form"),
        ("", "not of the form"),
        (8, "string"),
    ],
)
def test_a_bad_type_is_refused(path, refused, text, cause):
    with refused("kv_cache", cause):
        load_model(path, kv_cache=text)


def test_inspect_counts_the_types_bytes(path, capsys):
    main(["inspect", str(path), "--json", "--kv-cache", MIXED, "--kv-hadamard=false"])
    summary = json.loads(capsys.readouterr().out)["summary"]
    # Heads of 40 take two groups, or as 16-bit floats 40 numbers for a key and 48 for a value.
    assert summary["cache_bytes"] == summary["cache_tokens"] * 2 * (
        2 * (32 + 4) + 2 * (16 + 4) + 2 * (40 + 48)
    )
