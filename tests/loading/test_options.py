import tracemalloc

import gguf
import numpy as np
import pytest

from lamina.loading import open_checkpoint
from lamina.loading.quantize import WRITABLE_TYPES
from tiny import write_tiny


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("options") / "m.gguf", width=256, hidden=256, layers=1)


@pytest.mark.parametrize("type", WRITABLE_TYPES)
def test_quantize_gives_what_the_gguf_package_writes(path, tmp_path, type):
    written = open_checkpoint(write_tiny(tmp_path / "m.gguf", type=type, width=256, hidden=256, layers=1))
    for name, found in open_checkpoint(path, quantize=type.lower()).tensors.items():
        expected = written.tensors[name]
        assert (found.type, found.shape, found.nbytes) == (expected.type, expected.shape, expected.nbytes)
        np.testing.assert_array_equal(found.read(), expected.read(), strict=True)


def test_quantize_works_in_chunks(tmp_path):
    stack = np.random.default_rng(0).standard_normal((3, 1500, 2048), np.float32)
    path = write_tiny(tmp_path / "m.gguf", type="F16", edit=lambda tensors: tensors.update(stack=stack))
    tensor = open_checkpoint(path, quantize="Q8_0").tensors["stack"]
    tracemalloc.start()
    blocks = tensor.read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < blocks.nbytes + stack.nbytes / 2
    np.testing.assert_array_equal(blocks, gguf.quantize(stack.astype(np.float16), tensor.type))


def test_quantize_leaves_rows_that_fit_no_block(tmp_path):
    tensors = open_checkpoint(write_tiny(tmp_path / "m.gguf", type="F16", hidden=48), quantize="Q4_0").tensors
    types = [tensors[f"blk.0.ffn_{role}.weight"].type.name for role in ("norm", "up", "down")]
    assert types == ["F32", "Q4_0", "F16"]


def test_quantize_refusals(path, tmp_path, refused):
    with refused("Q4_K_M", "Q8_0, Q5_1"):
        open_checkpoint(path, quantize="Q4_K_M")
    with refused("m.gguf: ", "already quantized"):
        open_checkpoint(write_tiny(tmp_path / "m.gguf", type="Q8_0"), quantize="Q4_0")


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("llama.context_length", "77", 77),
        ("llama.context_length", np.int64(77), 77),
        ("llama.rope.freq_base", "500000", 500000.0),
        ("llama.rope.freq_base", 500000, 500000.0),
        ("llama.attention.layer_norm_rms_epsilon", "1e-6", 1e-6),
        ("tokenizer.ggml.add_bos_token", "True", True),
        ("tokenizer.ggml.add_bos_token", "1", True),
        ("tokenizer.ggml.merges", '["a b"]', ["a b"]),
        ("general.name", "123", "123"),
        ("llama.rope.scaling.type", "yarn", "yarn"),
        ("llama.rope.scaling.factor", "2.5", 2.5),
        ("llama.attention.sliding_window", "16", 16),
        ("tokenizer.ggml.add_eos_token", "false", False),
    ],
)
def test_override(path, key, given, expected):
    assert repr(open_checkpoint(path, overrides={key: given}).metadata[key]) == repr(expected)


@pytest.mark.parametrize(
    ("key", "given", "cause"),
    [
        ("llama.context_lenght", 5, "did you mean llama.context_length?"),
        ("qwen2.context_length", 5, "unknown key"),
        ("llama.context_length", "1.5", "must be an integer"),
        ("llama.context_length", None, "None"),
        ("tokenizer.ggml.add_bos_token", "maybe", "true or false"),
        ("general.name", 5, "must be a string"),
    ],
)
def test_bad_override(path, refused, key, given, cause):
    with refused(path, key, cause):
        open_checkpoint(path, overrides={key: given})
