"""Adapters in the pure layer, against weights that were changed by hand."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lamina
import lamina_ops as ops
from adapter_cases import mixed_batch, random_control, random_lora
from lamina import functional as F
from lamina.research import LoRA, logit_lens, run
from models.passes import IDS, assert_close, reference
from runtime.processes import run_python
from tiny import write_tiny

TOKENS = IDS[:16]


def merged(tensors, *scaled):
    return {
        name: values + sum(scale * lora.delta(name) for lora, scale in scaled if name in lora.matrices)
        for name, values in tensors.items()
    }


def test_loras_add_to_every_matrix(tiny, llm):
    scaled = [(random_lora(llm, 1), 1.0), (random_lora(llm, 2, ["attn_k", "ffn_down"], rank=11), -0.5)]
    expected = reference(merged(tiny[1], *scaled), TOKENS)
    assert np.abs(expected - reference(tiny[1], TOKENS)).max() > 1
    assert_close(llm.model(TOKENS, lora=scaled), expected)
    assert_close(llm.logits(TOKENS, lora=scaled), expected)


def test_a_control_vector_adds_to_the_residual(tiny, llm):
    control = random_control(llm, 1)
    for given, layers in [((control, 0.5), (0, 1)), ((control.only(1), 0.5), (1,))]:
        biases = {f"blk.{layer}.ffn_down.bias": 0.5 * control.directions[layer] for layer in layers}
        assert_close(llm.logits(TOKENS, control=given), reference(tiny[1] | biases, TOKENS))
    llm.adapters["mood"] = control
    for given in ("mood:0.5@1", {"mood": (0.5, 1, 1)}):
        assert_close(llm.logits(TOKENS, control=given), reference(tiny[1] | biases, TOKENS))
        assert_close(run(llm, TOKENS, control=given).logits, reference(tiny[1] | biases, TOKENS))


def test_the_step_takes_an_overlay(tiny, llm):
    lora, model = random_lora(llm, 1), llm.model
    batch = F.MicroBatch.pack([F.Run(0, 0, TOKENS, 2)], np.arange(2)[None])
    batch = dataclasses.replace(batch, overlay=F.Overlay.of(model, lora))
    logits, _ = jax.jit(F.forward)(model, model.empty_cache(2), batch)
    assert_close(logits, reference(merged(tiny[1], (lora, 1)), TOKENS)[-2:])


def test_the_lens_ends_at_the_adapted_logits(llm):
    llm.adapters["all"] = random_lora(llm, 1)
    expected = jax.nn.log_softmax(llm.logits(TOKENS, lora="all")).max(axis=1)
    assert_close(logit_lens(llm, TOKENS, lora="all").top_logprobs[-1, :, 0], expected)


@pytest.mark.slow
def test_training_lowers_the_loss_on_quantized_weights(tmp_path):
    def loss(lora, model):
        return -jax.nn.log_softmax(model(TOKENS[:-1], lora=lora))[jnp.arange(15), TOKENS[1:]].mean()

    with lamina.load(write_tiny(tmp_path / "tiny.gguf", type="Q4_0")) as llm:
        lora, descend = (
            LoRA.create(llm, 4, ["attn_q", "attn_k", "ffn_down"]),
            jax.jit(jax.value_and_grad(loss)),
        )
        np.testing.assert_array_equal(llm.logits(TOKENS, lora=lora), llm.logits(TOKENS))
        before = llm.score(TOKENS[:1], [TOKENS[1:]])[0].logprob
        for _ in range(30):
            lora = jax.tree.map(lambda values, slope: values - 0.1 * slope, lora, descend(lora, llm.model)[1])
        after = llm.score(TOKENS[:1], [TOKENS[1:]], lora=lora)[0].logprob
        assert after > before / 2
        assert after == pytest.approx(-15 * descend(lora, llm.model)[0], abs=0.5)


def test_the_gradient_is_the_slope(tiny, llm):
    lora, direction = random_lora(llm, 1), random_lora(llm, 2)

    def exact(step):
        moved = jax.tree.map(lambda values, change: values + step * change, lora, direction)
        return reference(merged(tiny[1], (moved, 1)), TOKENS)[-1, 7]

    gradient = jax.jit(jax.grad(lambda lora, model: model(TOKENS, lora=lora)[-1, 7]))(lora, llm.model)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert slope == pytest.approx((exact(1e-3) - exact(-1e-3)) / 2e-3, rel=1e-2)


def test_a_scale_of_zero_has_a_gradient(tiny, llm):
    lora = random_lora(llm, 1)
    up, down = (reference(merged(tiny[1], (lora, scale)), TOKENS)[-1, 7] for scale in (1e-3, -1e-3))
    slope = jax.jit(jax.grad(lambda scale, model: model(TOKENS, lora=(lora, scale))[-1, 7]))(0.0, llm.model)
    assert slope == pytest.approx((up - down) / 2e-3, rel=1e-2)


def test_a_scale_that_is_nan_is_not_taken_for_zero(llm):
    y, ones = np.zeros((1, 8), np.float32), np.ones((1, 1, 8), np.float32)
    scales = np.full((1, 1), np.nan, np.float32)
    assert np.isnan(ops.expand(y, ones[..., :1], ones, scales, llm.backend)).all()


def test_creating_takes_a_numpy_seed_and_only_a_finite_alpha(llm, refused):
    first, second = (LoRA.create(llm, key=key).matrices["blk.0.attn_q.weight"].a for key in (1, np.int64(1)))
    np.testing.assert_array_equal(first, second)
    for alpha in "8", np.nan:
        with refused("alpha"):
            LoRA.create(llm, alpha=alpha)


def test_bad_adapters_are_named(tiny, llm, refused, tmp_path):
    for given in (random_control(llm, 1), "name", (random_lora(llm, 1), "half")):
        with refused("a LoRA"):
            llm.model(TOKENS, lora=given)
    random_lora(llm, 1).save(tmp_path / "lora.gguf")
    with refused("no adapters"):
        F.load_model(tiny[0], default_lora=tmp_path / "lora.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"tensor": 4}, {"tensor": 2, "data": 2}], ids=str)
def test_a_mesh_gives_the_results_of_one_device(mesh, tmp_path):
    path = write_tiny(tmp_path / "tiny.gguf", type="Q8_0", width=128, hidden=160)
    code = f"""
        import sys, lamina
        from adapter_cases import mixed_batch
        print(mixed_batch(lamina.load(sys.argv[1], precision="exact", mesh={mesh})))
    """
    printed = run_python(code, path, JAX_NUM_CPU_DEVICES=4, PYTHONPATH=Path(__file__).parents[1])
    with lamina.load(path, precision="exact") as llm:
        assert_close(json.loads(printed), mixed_batch(llm))


@pytest.mark.parametrize(("layers", "cause"), [((1, 0), "backwards"), ((2, 5), "0 to 1"), ((-1,), "0 to 1")])
def test_only_refuses_a_range_that_names_no_layer(llm, layers, cause):
    with pytest.raises(lamina.LaminaError, match=cause):
        random_control(llm, 1).only(*layers)
