"""Seeded random Unicode, against llama-tokenize in $LLAMA_CPP_BIN."""

import json
import os
import random
import subprocess
import unicodedata
from pathlib import Path

import gguf
import pytest

from lamina.loading import open_checkpoint
from lamina.loading.pre_tokenizers import PRE_TOKENIZERS
from lamina.text import Tokenizer
from lamina.text.bpe import BYTE_OF
from text.random_text import merges_for, random_text

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore:.*no token for the byte")]
PARTS = 6000


@pytest.fixture
def llama_tokenize():
    program = Path(os.environ.get("LLAMA_CPP_BIN", "."), "llama-tokenize")
    if not program.is_file():
        pytest.skip("llama-tokenize is not in $LLAMA_CPP_BIN")

    def run(path, text):
        flags = ["--stdin", "--ids", "--no-escape", "--no-parse-special", "--no-bos"]
        done = subprocess.run([program, "-m", path, *flags], input=text.encode(), capture_output=True)
        if b"unknown pre-tokenizer type" in done.stderr:
            pytest.skip("this llama.cpp is older than the family")
        assert done.returncode == 0, done.stderr[-500:]
        return json.loads(done.stdout)

    return run


def write_vocabulary(path, **keys):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        (writer.add_array if isinstance(value, list) else writer.add_string)(f"tokenizer.ggml.{key}", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def _is_mark(character):
    return unicodedata.category(character).startswith("M")


def _is_simply_cased(character):
    return not _is_mark(character) and (
        character.isascii() or unicodedata.category(character) not in ("Lu", "Ll", "Lt")
    )


def text_for(pre):
    """Without what llama.cpp splits otherwise than the family's own tokenizer does."""
    if pre in ("deepseek-llm", "deepseek-coder"):  # it takes any whitespace beyond ASCII for a vertical tab
        return random_text(PARTS, keep=lambda each: each.isascii() or not each.isspace())
    if pre == "kimi-k2":  # it knows no case at all, and has its own list of Han characters
        return random_text(PARTS, keep=lambda each: _is_simply_cased(each) and not _is_near_han(each)).lower()
    if pre in PRE_TOKENIZERS and r"\p{Lu}" in PRE_TOKENIZERS[pre].patterns[0]:
        return random_text(PARTS, keep=_is_simply_cased)  # it knows only ASCII's case, and no marks in words
    if pre == "bert-bge":  # it keeps marks and private characters, and does not decompose in full
        return random_text(PARTS, keep=_is_undecorated)
    return random_text(PARTS)


def _is_near_han(character):
    return "\u2e80" <= character <= "\u303f"


def _is_undecorated(character):
    category = unicodedata.category(character)
    return (
        category[0] != "M"
        and category != "Co"
        and (character < "\u0180" or unicodedata.is_normalized("NFD", character))
        and character != "\x85"
    )


def as_normalized(text, pre):
    return unicodedata.normalize("NFC", text) if pre in PRE_TOKENIZERS and PRE_TOKENIZERS[pre].nfc else text


# Older releases of llama.cpp take Pixtral's for Llama 3's. It is Tekken.
@pytest.mark.parametrize("pre", [name for name in PRE_TOKENIZERS if name != "pixtral"])
def test_each_pre_tokenizer(llama_tokenize, tmp_path, pre):
    text = text_for(pre)
    merges = merges_for(text)
    tokens = [*BYTE_OF, *(merge.replace(" ", "") for merge in merges)]
    path = write_vocabulary(tmp_path / "v.gguf", model="gpt2", pre=pre, tokens=tokens, merges=merges)
    tokenizer = Tokenizer.load(path)
    ids = tokenizer.encode(text, add_bos=False)
    assert ids == llama_tokenize(path, as_normalized(text, pre))
    assert tokenizer.decode(ids) == as_normalized(text, pre)


def test_each_real_vocabulary(llama_tokenize, shared_data):
    """llama.cpp's source has more of them: Llama 3's, Qwen's, Gemma 4's, Command-R's and a Unigram."""
    folders = [Path(os.environ.get("LLAMA_CPP_SOURCE", "."), "models"), shared_data / "vocab"]
    paths = {path.name: path for folder in folders for path in folder.glob("ggml-vocab-*.gguf")}
    for name, path in sorted(paths.items()):
        metadata = open_checkpoint(path).metadata
        pre = metadata.get("tokenizer.ggml.pre")
        if pre or metadata["tokenizer.ggml.model"] != "gpt2":
            text = text_for(pre)
            ids = Tokenizer(metadata, name).encode(text, add_bos=False)
            assert ids == llama_tokenize(path, as_normalized(text, pre)), name


def test_rwkv(llama_tokenize, tmp_path):
    text = random_text(PARTS)
    data, draw = text.encode(), random.Random(0)
    spans = {data[start : start + draw.randint(2, 6)] for start in draw.sample(range(len(data)), PARTS)}
    tokens = [repr(each)[2:-1] for each in sorted(spans | {bytes([byte]) for byte in range(256)})]
    path = write_vocabulary(tmp_path / "v.gguf", model="rwkv", tokens=tokens)
    tokenizer = Tokenizer.load(path)
    assert tokenizer.encode(text) == llama_tokenize(path, text)
    assert tokenizer.decode(tokenizer.encode(text)) == text
