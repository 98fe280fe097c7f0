"""Merged models, against weights that were changed by hand and against llama.cpp."""

import os
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

import lamina
from lamina.models.adapters import LoRA, LowRank
from lamina.research import merge_lora
from tiny import TOKENS, write_tiny

SHAPES = {
    "blk.0.attn_q.weight": (64, 64),
    "blk.1.attn_k.weight": (16, 64),
    "blk.1.ffn_down.weight": (64, 128),
}


def adapter(seed, shapes=SHAPES, rank=3):
    random = np.random.default_rng(seed)

    def factor(*shape):
        return random.normal(0, 0.2, shape).astype(np.float32)

    matrices = {name: LowRank(factor(rank, c), factor(r, rank), 1.5) for name, (r, c) in shapes.items()}
    return LoRA(matrices, "llama")


def weights(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def types(path):
    return {t.tensor_type.name for t in gguf.GGUFReader(path).tensors if len(t.shape) > 1}


@pytest.mark.parametrize("base_type", ["F32", "Q4_0"])
def test_each_adapter_is_added_at_its_scale(tmp_path, monkeypatch, base_type):
    monkeypatch.setattr("lamina.loading.tensor.CHUNK_VALUES", 1000)
    base, first, second = write_tiny(tmp_path / "base.gguf", type=base_type), adapter(1), adapter(2, rank=5)
    second.save(tmp_path / "second.gguf")
    given = [first, (tmp_path / "second.gguf", -0.5)]
    expected = {name: values.astype(np.float64) for name, values in weights(base).items()}
    for lora, scale in ((first, 1), (second, -0.5)):
        for name, one in lora.matrices.items():
            expected[name] += scale * 1.5 * one.b @ one.a

    exact = weights(merge_lora(base, given, tmp_path / "exact.gguf", quantize="F32"))
    half = weights(merge_lora(base, given, tmp_path / "half.gguf"))
    assert exact.keys() == expected.keys() and types(tmp_path / "half.gguf") == {"F16"}
    for name, values in exact.items():
        np.testing.assert_allclose(values, expected[name], atol=1e-6)
        np.testing.assert_array_equal(half[name], values.astype(np.float16) if values.ndim > 1 else values)


def test_the_ways_to_give_a_scale_agree(tmp_path):
    base, lora = write_tiny(tmp_path / "base.gguf"), tmp_path / "lora.gguf"
    adapter(1).save(lora)
    forms = [(lora, 0.5), [(str(lora), 0.5)], {lora: 0.5}]
    files = {merge_lora(base, form, tmp_path / "out.gguf", overwrite=True).read_bytes() for form in forms}
    assert len(files) == 1


@pytest.mark.parametrize("name", ["token_embd.weight", "output.weight"])
def test_tied_embeddings_are_untied(tmp_path, name):
    base, lora = write_tiny(tmp_path / "base.gguf", tied=True), adapter(1, {name: (len(TOKENS), 64)})
    merged, tied = weights(merge_lora(base, lora, tmp_path / "out.gguf", quantize="F32")), weights(base)
    for either in ("token_embd.weight", "output.weight"):
        change = lora.delta(name) if either == name else 0
        np.testing.assert_allclose(merged[either], tied["token_embd.weight"] + change, atol=1e-6)


def test_refusals(tmp_path, refused):
    base, lora, output = write_tiny(tmp_path / "base.gguf"), tmp_path / "lora.gguf", tmp_path / "out.gguf"
    adapter(1).save(lora)
    for given, word in [
        ([], "no adapter"),
        (None, "LoRA or a path"),
        ((lora, float("nan")), "finite"),
        ((lora, 1e9), "too large for F16"),
        (tmp_path / "none.gguf", "missing"),
        (adapter(1, {"blk.0.attn_q.weight": (32, 64)}), "another base"),
    ]:
        with refused(word):
            merge_lora(base, given, output)
    for source in (base, lora):
        with refused("made from"):
            merge_lora(base, lora, source, overwrite=True)
    with refused("Q4_K"):
        merge_lora(base, lora, output, quantize="Q4_K")
    assert set(tmp_path.iterdir()) == {base, lora}


@pytest.mark.oracle
def test_llama_cpp_gives_the_logits_of_the_base_with_the_adapters(tmp_path):
    program = Path(os.environ.get("LLAMA_CPP_BIN", "."), "llama-debug")
    if not program.exists():
        pytest.skip("llama-debug is not in $LLAMA_CPP_BIN")
    prompt = "hello there, the merged model"

    def logits(model, *flags):
        options = ["-p", prompt, "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--save-logits"]
        command = [program, "-m", model, *options, "--logits-output-dir", tmp_path, *flags]
        subprocess.run(command, check=True, capture_output=True)
        return np.fromfile(tmp_path / f"llamacpp-{model.stem}.bin", np.float32)

    base, scales = write_tiny(tmp_path / "base.gguf"), {tmp_path / "a.gguf": 1.0, tmp_path / "b.gguf": 0.5}
    for seed, path in enumerate(scales):
        adapter(seed).save(path)
    applied = logits(base, "--lora-scaled", ",".join(f"{path}:{scale}" for path, scale in scales.items()))
    assert np.abs(applied - logits(base)).max() > 1
    exact = merge_lora(base, scales, tmp_path / "exact.gguf", quantize="F32")
    np.testing.assert_allclose(logits(exact), applied, atol=1e-3)
    np.testing.assert_allclose(logits(merge_lora(base, scales, tmp_path / "half.gguf")), applied, atol=0.05)
    with lamina.load(exact, precision="exact") as llm:
        np.testing.assert_allclose(llm.logits(prompt)[-1], applied, atol=1e-3)
