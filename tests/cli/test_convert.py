import json
import sys

import numpy as np

from lamina.loading import open_checkpoint
from lamina.models.adapters import LoRA, LowRank
from lamina.research import merge_lora
from recorded.variants import write_folder


def test_convert(command, failure, tmp_path):
    folder, output = write_folder("sliding_window", tmp_path / "model"), tmp_path / "out.gguf"
    printed = command("convert", folder, output, "--quantize=Q8_0", "--overrides.general.name=Mine", "--json")
    assert json.loads(printed.out) == {"output": str(output), "bytes": output.stat().st_size}
    assert printed.err.startswith("lamina: ") and printed.err.count("\n") == 1
    written = open_checkpoint(output)
    assert (written.metadata["general.name"], written.tensors["output.weight"].type.name) == ("Mine", "Q8_0")
    assert "--overwrite" in failure("convert", folder, output)
    command("convert", folder, output, "--overwrite")
    assert open_checkpoint(output).tensors["output.weight"].type.name == "F32"


def test_merge(command, failure, path, tmp_path):
    lora, output = tmp_path / "lora.gguf", tmp_path / "out.gguf"
    LoRA({"blk.0.attn_q.weight": LowRank(np.ones((2, 64)), np.ones((64, 2)))}, "llama").save(lora)
    assert "each of the 2" in failure("merge", path, output, "--lora", lora, lora, "--scales", 1)
    command("merge", path, output, "--lora", lora, lora, "--scales", 0.5, -2)
    assert (
        output.read_bytes() == merge_lora(path, [(lora, 0.5), (lora, -2)], tmp_path / "b.gguf").read_bytes()
    )


def test_lm_eval_without_its_extra(failure, monkeypatch, path):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "[lm-eval]" in failure("lm-eval", path, "--tasks", "arc_easy", "--help")
