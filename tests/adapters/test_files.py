"""Adapters' files, against peft and llama.cpp."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import lamina
from adapter_cases import random_control, random_lora
from lamina.research import LoRA, merge_lora
from models.passes import assert_close
from recorded.variants import write_folder
from tiny import write_tiny

IDS = list(range(3, 40))


def test_a_saved_lora_is_the_same_and_replaces_no_file(llm, refused, tmp_path):
    lora, path = random_lora(llm, 1, rank=4), tmp_path / "lora.gguf"
    lora.save(path)
    with refused("exists"):
        random_lora(llm, 2).save(path)
    np.testing.assert_array_equal(llm.logits(IDS, lora=LoRA.load(path)), llm.logits(IDS, lora=lora))


def write_peft(folder, config=(), name="model.layers.0.self_attn.q_proj"):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"lora_alpha": 4, "r": 2} | dict(config)))
    a, b = np.ones((2, 64), np.float32), np.arange(128, dtype=np.float32).reshape(64, 2)
    factors = {f"base_model.model.{name}.lora_{part}.weight": x for part, x in (("A", a), ("B", b))}
    save_file(factors, folder / "adapter_model.safetensors")
    return folder


def test_peft_rows_are_paired_for_rope(llm, tmp_path):
    one = LoRA.load(write_peft(tmp_path / "peft"), llm).matrices["blk.0.attn_q.weight"]
    assert (one.scale, list(one.b[:8, 0] / 2)) == (2, [0, 4, 1, 5, 2, 6, 3, 7])


def test_a_file_beside_a_peft_adapter_does_not_stand_for_it(llm, refused, tmp_path):
    folder = write_peft(tmp_path / "peft")
    assert list(LoRA.load(folder / "adapter_model.safetensors", llm).matrices) == ["blk.0.attn_q.weight"]
    (folder / "best.safetensors").write_bytes(b"")
    with refused("best.safetensors", "a folder with"):
        LoRA.load(folder / "best.safetensors", llm)


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ({"config": {"use_dora": True}}, "DoRA"),
        ({"config": {"init_lora_weights": "pissa"}}, "changes the base"),
        ({"config": {"peft_type": "IA3"}}, "IA3"),
        ({"name": "model.layers.9.self_attn.q_proj"}, "another base"),
    ],
)
def test_what_peft_would_compute_differently_is_refused(llm, refused, tmp_path, arguments, word):
    with refused(word):
        LoRA.load(write_peft(tmp_path / "peft", **arguments), llm)


@pytest.mark.oracle
@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["q_proj", "k_proj"]},
        {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"up_proj": 9}},
        {"target_modules": ["embed_tokens", "lm_head", "v_proj"], "alpha_pattern": {"v_proj": 3}},
    ],
    ids=["q-and-k", "rslora", "embeddings"],
)
def test_peft_gives_the_same_logits(tmp_path, config):
    peft, torch, transformers = map(pytest.importorskip, ("peft", "torch", "transformers"))
    folder = write_folder("biases", tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **config))
    torch.manual_seed(0)
    with torch.no_grad():
        for name, values in model.named_parameters():
            if "lora_" in name:
                values.normal_(0, 0.1)
        expected = model.eval()(torch.tensor([IDS])).logits[0].numpy()
    model.save_pretrained(tmp_path / "peft")
    base = lamina.functional.load_model(folder, precision="exact")
    assert np.abs(base(IDS) - expected).max() > 0.5
    assert_close(base(IDS, lora=LoRA.load(tmp_path / "peft", base)), expected)
    merged = merge_lora(folder, tmp_path / "peft", tmp_path / "merged.gguf", quantize="F32")
    assert_close(lamina.functional.load_model(merged, precision="exact")(IDS), expected)


@pytest.mark.oracle
def test_llama_cpp_reads_both_kinds(tmp_path):
    program = Path(os.environ.get("LLAMA_CPP_BIN", "."), "llama-debug")
    if not program.exists():
        pytest.skip("llama-debug is not in $LLAMA_CPP_BIN")
    path, prompt = write_tiny(tmp_path / "base.gguf", layers=4), "hello there, the adapted model"
    lora, control = tmp_path / "lora.gguf", tmp_path / "control.gguf"
    random_lora(path, 1).save(lora)
    random_control(path, 2).only(1).save(control)
    options = ["-p", prompt, "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--save-logits"]
    options += ["--lora-scaled", f"{lora}:0.5", "--control-vector-scaled", f"{control}:0.7"]
    options += ["--control-vector-layer-range", "1", "2", "--logits-output-dir", tmp_path]
    subprocess.run([program, "-m", path, *options], check=True, capture_output=True)
    with lamina.load(path, precision="exact", adapters={"a": lora, "b": control}) as llm:
        ours = llm.logits(prompt, lora="a:0.5", control="b:0.7@1-2")[-1]
    assert_close(ours, np.fromfile(tmp_path / "llamacpp-base.bin", np.float32))
