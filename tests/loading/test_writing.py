"""The GGUF writer, read back by the gguf package."""

import os
import tracemalloc

import gguf
import numpy as np
import pytest

import lamina
from lamina.loading import open_checkpoint
from lamina.loading.quantize import WRITABLE_TYPES
from lamina.loading.writing import write_gguf
from tiny import write_tiny

KEYS = {"general.architecture": "test"}


def types(path):
    fields = gguf.GGUFReader(path).fields
    return {key: " ".join(type.name for type in field.types) for key, field in fields.items()}


def contents(checkpoint):
    return {name: (t.type, t.shape, t.read().tobytes()) for name, t in checkpoint.tensors.items()}


def test_keys_get_the_types_that_llama_cpp_reads(tmp_path):
    cases = {
        "count": (3, "UINT32"),
        "negative": (-1, "INT32"),
        "large": (2**40, "UINT64"),
        "real": (0.5, "FLOAT32"),
        "flag": (True, "BOOL"),
        "text": ("", "STRING"),
        "texts": (["a", "né"], "ARRAY STRING"),
        "ids": ([1, 2], "ARRAY INT32"),
        "mixed": ([1, 2.5], "ARRAY FLOAT32"),
        "own": (np.int16(7), "INT16"),
        "general.sampling.top_k": (40, "INT32"),
        "general.sampling.temp": (1, "FLOAT32"),
        "tokenizer.ggml.precompiled_charsmap": ([0, 255], "ARRAY UINT8"),
    }
    values = {key: value for key, (value, _) in cases.items()}
    path = write_gguf(tmp_path / "a.gguf", KEYS | values | {"empty": []}, {})
    assert open_checkpoint(path).metadata == KEYS | values
    assert types(path).items() >= {key: type for key, (_, type) in cases.items()}.items()


def test_arrays_of_any_size_and_layout(tmp_path):
    arrays = {
        "odd": np.arange(3, dtype=np.float16),
        "transposed": np.arange(15.0).reshape(3, 5).T,
        "cube": np.arange(24, dtype=np.float32).reshape(2, 3, 4),
    }
    stored = gguf.GGUFReader(write_gguf(tmp_path / "new" / "a.gguf", KEYS, arrays)).tensors
    assert [tensor.tensor_type.name for tensor in stored] == ["F16", "F32", "F32"]
    for tensor in stored:
        np.testing.assert_array_equal(tensor.data, arrays[tensor.name])


@pytest.mark.parametrize("value", [None, {"a": 1}, [[1], [2, 3]], [1, "a"], 2**70, "\ud800"])
def test_a_value_that_gguf_cannot_store(tmp_path, refused, value):
    with refused("cannot store"):
        write_gguf(tmp_path / "a.gguf", KEYS | {"key": value}, {})
    assert not list(tmp_path.iterdir())


def test_bad_outputs(tmp_path, refused):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    for path, word in [
        (None, "path"),
        ("gs://bucket/a.gguf", "URL"),
        (tmp_path, "regular file"),
        (tmp_path / "pipe", "regular file"),
        (f"{tmp_path}/new/", "regular file"),
        (tmp_path / "file" / "a.gguf", "cannot write"),
    ]:
        with refused(word):
            write_gguf(path, KEYS, {}, overwrite=True)


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def interrupt(size):
        raise KeyboardInterrupt

    (path := tmp_path / "a.gguf").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_gguf(path, KEYS, {"a": np.ones(4)}, overwrite=True, advance=interrupt)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_file_that_appears_meanwhile_is_kept(tmp_path, refused):
    path = tmp_path / "a.gguf"
    with refused("exists"):
        write_gguf(path, KEYS, {"a": np.ones(4)}, advance=lambda size: path.write_text("theirs"))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "theirs"


@pytest.mark.parametrize("type", [None, *WRITABLE_TYPES])
def test_a_converted_folder_has_the_keys_and_bytes_that_loading_gives(make_folder, tmp_path, type):
    folder = make_folder("llama3")
    written = open_checkpoint(lamina.convert(folder, tmp_path / "a.gguf", quantize=type))
    loaded = open_checkpoint(folder, quantize=type)
    assert written.metadata.items() >= loaded.metadata.items()
    assert contents(written) == contents(loaded)
    named = gguf.LlamaFileType(written.metadata["general.file_type"]).name
    assert (type if type and not type.startswith("TQ") else "F32") in named  # TQ's blocks fit no row


def test_a_split_file_is_joined_and_keeps_its_keys_types(tmp_path):
    source = write_tiny(tmp_path / "tiny.gguf", type="Q8_0", split=3)
    joined = lamina.convert(source, tmp_path / "joined.gguf")
    assert contents(open_checkpoint(joined)) == contents(open_checkpoint(source))
    assert not any(key.startswith("split.") for key in types(joined))

    own = {"a": np.uint64(1), "b": np.array([1], np.uint32), "c": np.float64(0.1), "d": np.uint8(1)}
    source = write_gguf(tmp_path / "typed.gguf", KEYS | own, {})
    copy = lamina.convert(source, tmp_path / "copy.gguf", overrides={"d": -5})
    assert [types(copy)[key] for key in own] == ["UINT64", "ARRAY UINT32", "FLOAT64", "INT32"]


def test_only_what_the_user_allows_is_overwritten(make_folder, tmp_path, refused):
    folder = make_folder()
    path = lamina.convert(folder, folder / "model.gguf")
    with refused(path, "exists"):
        lamina.convert(folder, path, quantize="F16")
    lamina.convert(folder, path, quantize="F16", overwrite=True)
    assert open_checkpoint(path).metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_F16
    (link := tmp_path / "link.gguf").symlink_to(path)
    for source, output in [
        (path, link),
        (folder, folder / "model.safetensors"),
        (folder, folder / "config.json"),
    ]:
        with refused("made from"):
            lamina.convert(source, output, overwrite=True)


@pytest.mark.parametrize(("value", "type"), [(1e6, "F16"), (np.nan, None), (np.inf, "Q8_0")])
def test_weights_that_would_not_be_finite(tmp_path, refused, value, type):
    source = write_tiny(tmp_path / "tiny.gguf", edit=lambda tensors: tensors["output.weight"].put(5, value))
    with refused("output.weight", "NaN or infinity"):
        lamina.convert(source, tmp_path / "a.gguf", quantize=type)
    assert list(tmp_path.iterdir()) == [source]


def test_a_setting_that_llama_cpp_ignores_gives_a_warning(make_folder, tmp_path):
    with pytest.warns(UserWarning, match="llama.cpp ignores the key llama.attention.sliding_window"):
        lamina.convert(make_folder("sliding_window"), tmp_path / "a.gguf")


def test_memory_stays_below_one_tensor(tmp_path):
    source = write_gguf(tmp_path / "large.gguf", KEYS, {"a": np.ones((4096, 4096), np.float16)})
    tracemalloc.start()
    try:
        lamina.convert(source, tmp_path / "a.gguf", quantize="F32")
        assert tracemalloc.get_traced_memory()[1] < 4096 * 4096 * 4 / 2
    finally:
        tracemalloc.stop()
