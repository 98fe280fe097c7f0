import random
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pytest

from lamina.errors import LaminaError
from lamina.loading import non_finite_tensors, open_checkpoint
from tiny import write_tiny


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def key(name, type, value):
    return string(name) + struct.pack("<I", type) + value


def array(type, count, items=b""):
    return key("list", 9, struct.pack("<IQ", type, count) + items)


def tensor(name="a", dimensions=(32,), type=0, offset=0):
    return string(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, type, offset)


def file(keys=(), tensors=()):
    return struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(keys)) + b"".join(
        [*keys, *tensors, bytes(512)]
    )


@pytest.mark.parametrize("type", ["F32", "F16", "BF16", "Q8_0", "Q4_1"])
def test_agrees_with_the_gguf_package(tmp_path, type):
    metadata = {"floats": [0.5, 2.0], "flags": [True, False], "texts": ["", "é\0", "🦒"], "negative": -3}
    path = write_tiny(tmp_path / "m.gguf", type=type, metadata=metadata)
    checkpoint, reader = open_checkpoint(path), gguf.GGUFReader(path)

    assert (checkpoint.name, checkpoint.files) == (str(path), [path])
    assert checkpoint.metadata == {
        k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")
    }
    assert list(checkpoint.tensors) == [expected.name for expected in reader.tensors]
    for expected in reader.tensors:
        found = checkpoint.tensors[expected.name]
        assert (found.type, found.nbytes) == (expected.tensor_type, expected.n_bytes)
        assert found.shape == tuple(expected.shape[::-1])
        np.testing.assert_array_equal(found.read(), expected.data.view(np.uint8), strict=True)


def test_reads_share_the_map_and_outlive_release(tmp_path):
    path = write_tiny(tmp_path / "m.gguf")
    weight = open_checkpoint(path).tensors["output.weight"]
    blocks = weight.read()
    before = blocks.copy()
    assert np.shares_memory(blocks, weight.read()) and not blocks.flags.writeable
    weight.release()
    del weight
    np.testing.assert_array_equal(blocks, before)


def test_threads_may_read_and_release_at_once(tmp_path):
    weight = open_checkpoint(write_tiny(tmp_path / "m.gguf"), quantize="Q8_0").tensors["output.weight"]
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: weight.read().tobytes(), range(16))) == {weight.read().tobytes()}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("finish", ["release", "check"])
def test_pages_leave_resident_memory(tmp_path, finish):
    def resident_kilobytes():
        maps = Path("/proc/self/smaps").read_text().split(str(path))[1:]
        return sum(int(entry.partition("Rss:")[2].split()[0]) for entry in maps)

    path = write_tiny(tmp_path / "m.gguf", edit=lambda t: t.update(big=np.ones((4096, 1024), np.float32)))
    checkpoint = open_checkpoint(path)
    checkpoint.tensors["big"].read().max()
    assert resident_kilobytes() > 16_000
    checkpoint.tensors["big"].release() if finish == "release" else non_finite_tensors(checkpoint)
    assert resident_kilobytes() < 4_000


def test_vocabulary_only_file(shared_data):
    checkpoint = open_checkpoint(shared_data / "vocab/ggml-vocab-deepseek-llm.gguf")
    assert len(checkpoint.metadata["tokenizer.ggml.tokens"]) == 102400
    assert checkpoint.tensors == {}


def test_setting_checks_the_kind(tmp_path, refused):
    checkpoint = open_checkpoint(write_tiny(tmp_path / "m.gguf"))
    assert repr(checkpoint.setting("llama.block_count", float)) == "2.0"
    assert checkpoint.setting("absent", int, None) is None
    with refused("m.gguf: ", "absent is missing"):
        checkpoint.setting("absent", int)
    for name in ("llama.rope.freq_base", "tokenizer.ggml.add_bos_token", "tokenizer.ggml.tokens"):
        with refused(f"{name} must be an integer"):
            checkpoint.setting(name, int, 0)


@pytest.mark.parametrize("type", ["F32", "BF16", "Q8_0"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_finds_non_finite_tensors(tmp_path, type):
    def edit(tensors):
        tensors["blk.1.ffn_up.weight"][-1, -1] = np.nan
        tensors["output_norm.weight"][0] = np.inf

    checkpoint = open_checkpoint(write_tiny(tmp_path / "m.gguf", type=type, edit=edit))
    assert non_finite_tensors(checkpoint) == ["blk.1.ffn_up.weight", "output_norm.weight"]


def test_opening_gguf_imports_nothing_slow(tmp_path):
    code = "import sys, lamina.loading as l; l.open_checkpoint(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", code, write_tiny(tmp_path / "m.gguf")], text=True
    )
    assert not {"jax", "huggingface_hub", "safetensors"} & set(modules.split())


BAD_FILES = {
    "is empty": b"",
    "not a GGUF file": b"PK\x03\x04" + bytes(100),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "HTML page": b"\n<!DOCTYPE html><html></html>",
    "version 1 ": b"GGUF\1" + bytes(40),
    "version 4 ": b"GGUF\4" + bytes(40),
    "big-endian": b"GGUF\0\0\0\3" + bytes(40),
    "tensors, and the limit": struct.pack("<4sIQQ", b"GGUF", 3, 1 << 60, 0),
    "metadata keys, and the limit": struct.pack("<4sIQQ", b"GGUF", 3, 0, 1 << 60),
    "bytes in a string": file([key("text", 8, struct.pack("<Q", 1 << 63))]),
    "in a string, and the limit": file([array(8, 1, struct.pack("<Q", (1 << 64) - 1))]),
    "array items": file([array(8, 1 << 40)]),
    "truncated: the metadata": file([array(4, 1 << 20)]),
    "nested": file([array(9, 1, struct.pack("<IQ", 9, 1) * 5000)]),
    "damaged GGUF metadata: 77": file([key("value", 77, b"")]),
    "alignment": file([key("general.alignment", 4, bytes(4))]),
    "duplicate metadata key a b": file([key("a\nb", 0, b"\1")] * 2),
    "duplicate tensor a": file([], [tensor(), tensor(offset=128)]),
    "overlaps": file([], [tensor(), tensor("b", offset=64)]),
    "misaligned": file([], [tensor(offset=3)]),
    "5 dimensions": file([], [tensor(dimensions=(1,) * 5)]),
    "claims the shape (4611686018427387904, 4)": file([], [tensor(dimensions=(4, 1 << 62))]),
    "claims the shape (0,)": file([], [tensor(dimensions=(0,))]),
    "truncated: tensor a": file([], [tensor(dimensions=(1 << 16,) * 4)]),  # zero values, in 64 bits
    "tensor a has the unknown type 99": file([], [tensor(type=99)]),
    "rows of 48, no multiple of Q8_0's block": file([], [tensor(dimensions=(48, 2), type=8)]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_file(tmp_path, refused, cause):
    path = tmp_path / "m.gguf"
    path.write_bytes(BAD_FILES[cause])
    with refused(f"{path}: ", cause):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("size", "place"),
    [
        (2, "the header"),
        (20, "the header"),
        (100, "the metadata"),
        (2000, "the metadata"),
        (-1, "tensor output"),
    ],
)
def test_truncated(tmp_path, refused, size, place):
    path = write_tiny(tmp_path / "m.gguf")
    path.write_bytes(path.read_bytes()[:size])
    with refused(path, f"truncated: {place}"):
        open_checkpoint(path)


def test_corrupt_header_is_refused_or_readable(tmp_path):
    metadata = {"tokenizer.ggml.tokens": ["a", "bc"], "tokenizer.ggml.token_type": [1, 1]}
    path = write_tiny(tmp_path / "m.gguf", type="Q8_0", layers=1, hidden=32, metadata=metadata)
    original, header_size = path.read_bytes(), gguf.GGUFReader(path).data_offset
    rng, refusals, trials = random.Random(0), 0, 600
    for _ in range(trials):
        damaged = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(header_size)] = rng.choice([0, 1, 8, 9, 128, 255, rng.randrange(256)])
        path.unlink()
        path.write_bytes(damaged)
        try:
            checkpoint = open_checkpoint(path)
        except LaminaError as error:
            assert str(error).startswith(str(path)) and str(error).isprintable()
            refusals += 1
        else:
            assert all(t.read().size == t.nbytes for t in checkpoint.tensors.values())
    assert 0 < refusals < trials
