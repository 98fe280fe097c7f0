import gguf
import numpy as np
import pytest

from tiny import write_tiny


def cut(path):
    path.write_bytes(write_tiny(path).read_bytes()[:-100])


def lose_a_part(path):
    first = write_tiny(path, split=3)
    first.with_name(first.name.replace("00001", "00002")).unlink()
    return first


def unknown_type(path):
    gguf.GGUFReader(write_tiny(path), "r+").tensors[0].field.parts[-2][0] = 999


def absurd_count(path):
    path.write_bytes(b"GGUF\3\0\0\0" + (2**60).to_bytes(8, "little") * 2)


def text(content):
    def write(path):
        path.write_text(content)

    return write


@pytest.mark.parametrize("name", ["generate", "chat", "tokenize", "inspect", "bench"])
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "missing"),
        (cut, "truncated"),
        (text("some other kind of file, long enough for a header"), "not a GGUF"),
        (text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"), "LFS pointer"),
        (lose_a_part, "00002-of-00003"),
        (unknown_type, "999"),
        (absurd_count, "claims"),
    ],
)
def test_bad_file(failure, tmp_path, name, write, cause):
    path = tmp_path / "broken.gguf"
    line = failure(name, write(path) or path)
    assert "broken" in line
    assert cause in line.replace(str(tmp_path), "")


@pytest.mark.parametrize("key", ["general.architecture", "tokenizer.ggml.pre"])
def test_unknown_kind_of_model(failure, tmp_path, key):
    line = failure("generate", write_tiny(tmp_path / "odd.gguf", metadata={key: "unheard-of"}), "h")
    assert "odd.gguf" in line
    assert "unheard-of" in line


def test_a_nan_weight(failure, tmp_path):
    path = write_tiny(tmp_path / "nan.gguf", type="Q8_0", edit=lambda t: t["output_norm.weight"].fill(np.nan))
    assert "not finite" in failure("generate", path, "h")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("frobnicate", "frobnicate"),
        ("generate", "MODEL"),
        ("generate MODEL", "empty"),
        ("generate MODEL a surplus", "surplus"),
        ("generate MODEL h --colour red", "--colour"),
        ("generate MODEL h --max-tokens", "--max-tokens"),
        ("generate MODEL h --max-tokens many", "many"),
        ("generate MODEL h --max-tokens inf", "inf"),
        ("generate MODEL h --max-tokens 1.5", "1.5"),
        ("generate MODEL h --temperature -1", "temperature"),
        ("generate MODEL h --temperature nan", "temperature"),
        ("generate MODEL h --precision half", "half"),
        ("generate MODEL h --implementation cuda", "cuda"),
        ("generate MODEL h --quantize Q4_0", "already quantized"),
        ("generate MODEL h --cache-bytes 10", "cache_bytes"),
        ("generate MODEL 123456789 --context 8", "9 tokens, but the context holds 8"),
        ("generate MODEL h --overrides a=1", "overrides"),
        ("generate MODEL h --overrides.llama.rope.freq_bse=1", "did you mean llama.rope.freq_base"),
        ("generate MODEL h --overrides.llama.block_count=two", "integer"),
        ("generate MODEL h --overrides.llama=1 --overrides.llama.block_count=2", "llama"),
        ("generate MODEL \udcff", "Unicode"),
        ("chat MODEL hi --overrides.tokenizer.chat_template={%", "template"),
        ("bench MODEL --sequences 0", "sequences"),
        ("bench MODEL --depths 1 x", "depths"),
        ("bench MODEL --repeats 0", "repeats"),
    ],
    ids=ascii,
)
def test_bad_arguments(failure, path, arguments, cause):
    line = failure(*(path if word == "MODEL" else word for word in arguments.split()))
    assert cause.lower() in line.lower()


@pytest.mark.parametrize("name", ["generate", "chat", "tokenize"])
def test_input_that_is_not_utf8(failure, path, name):
    assert "UTF-8" in failure(name, path, stdin=b"caf\xe9\n")
