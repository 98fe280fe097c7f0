"""A tokenizer from its own files, beside a model or alone, and from the hub without the weights."""

import json

import pytest
import sentencepiece
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors

from lamina.loading import gguf_head
from lamina.options.text import TextOptions
from lamina.text import Tokenizer
from loading.test_sources import hub  # noqa: F401
from text.random_text import random_text
from tiny import CHATML, EOS, MERGES, TOKENS, write_tiny

TEXT = random_text(500, keep=lambda each: each != "\u2028")


def byte_level(path, pre_tokenizer=None, normalizer=None):
    ids = {token: index for index, token in enumerate(TOKENS)}
    original = tokenizers.Tokenizer(models.BPE(ids, [tuple(merge.split()) for merge in MERGES]))
    original.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    original.normalizer = normalizer
    original.add_special_tokens(TOKENS[-4:])
    path.parent.mkdir(exist_ok=True)
    original.save(str(path))
    return original


def test_a_tokenizer_json_mends_an_old_file(tmp_path):
    model = write_tiny(tmp_path / "old.gguf", metadata={"tokenizer.ggml.pre": None})
    original = byte_level(tmp_path / "tokenizer.json")
    for given in (tmp_path / "tokenizer.json", tmp_path):
        tokenizer = Tokenizer.load(model, tokenizer=given)
        assert tokenizer.encode(TEXT) == original.encode(TEXT).ids
        assert (tokenizer.eos_id, tokenizer.chat_template) == (EOS, CHATML)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<s>", "chat_template": "T"}))
    tokenizer = Tokenizer.load(model, tokenizer=tmp_path)
    assert (tokenizer.piece(tokenizer.eos_id), tokenizer.chat_template) == ("<s>", "T")


def test_steps_that_are_in_no_family_run_as_written(tmp_path, refused):
    steps = pre_tokenizers.Sequence([pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel()])
    original = byte_level(path := tmp_path / "tokenizer.json", steps, normalizers.Lowercase())
    assert Tokenizer.load(path).encode(TEXT) == original.encode(TEXT).ids
    path.write_text(path.read_text(encoding="utf-8").replace("Lowercase", "Novel"), encoding="utf-8")
    with refused(path, "malformed"):
        Tokenizer.load(path)


@pytest.mark.parametrize(("kind", "rule"), [("bpe", "identity"), ("unigram", "nmt_nfkc")])
def test_a_tokenizer_model_serves_a_file_with_no_vocabulary(tmp_path, kind, rule):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the quick brown fox jumps over the lazy dog", "The other 1234"]),
        model_prefix=tmp_path / "tokenizer",
        model_type=kind,
        vocab_size=37,
        normalization_rule_name=rule,
        remove_extra_whitespaces=kind == "unigram",
        minloglevel=2,
    )
    path = str(tmp_path / "tokenizer.model")
    metadata = {"general.architecture": "llama", "llama.vocab_size": 64}
    tokenizer = Tokenizer(metadata, "m.gguf", TextOptions(tokenizer=path))
    assert len(tokenizer) == 64
    assert tokenizer.encode(TEXT, add_bos=False) == sentencepiece.SentencePieceProcessor(path).encode(TEXT)


def test_wordpiece_and_unigram_from_tokenizer_json(tmp_path):
    words = ["[UNK]", "[CLS]", "[SEP]", "the", "a", "##a", "##the", ",", "e"]
    bert = tokenizers.Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}))
    bert.normalizer, bert.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    bert.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    bert.add_special_tokens(words[:3])
    scored = [("<unk>", 0.0), ("▁", -1.0), ("the", -2.0), ("▁the", -2.5), ("a", -3.0)]
    unigram = tokenizers.Tokenizer(models.Unigram(scored, unk_id=0))
    unigram.pre_tokenizer = pre_tokenizers.Metaspace()
    for original in (bert, unigram):
        original.save(str(tmp_path / "tokenizer.json"))
        assert Tokenizer.load(tmp_path).encode("a" + TEXT) == original.encode("a" + TEXT).ids


def test_a_tokenizer_that_does_not_fit_is_refused(tmp_path, refused):
    model = write_tiny(tmp_path / "m.gguf")
    with refused("holds no tokenizer.json"):
        Tokenizer.load(model, tokenizer=tmp_path)
    with refused("absent.json", "missing"):
        Tokenizer.load(model, tokenizer=tmp_path / "absent.json")
    with refused("unknown pre-tokenizer 'qwen9'", "qwen2"):
        Tokenizer.load(model, pre_tokenizer="qwen9")
    with refused("pre_tokenizer is for byte-level BPE"):
        Tokenizer.load(model, {"tokenizer.ggml.model": "llama"}, pre_tokenizer="qwen2")
    with refused("did you mean chat_template"):
        Tokenizer.load(model, template="chatml")
    byte_level(tmp_path / "tokenizer.json")
    with refused("vocab_size is 9, but the tokenizer has the id"):
        Tokenizer({"tokenizer.ggml.tokens": ["a"] * 9}, "m.gguf", TextOptions(tokenizer=tmp_path))


def test_a_repo_of_safetensors_gives_only_its_tokenizer(hub):  # noqa: F811
    original = byte_level(hub.folder / "tokenizer.json")
    (hub.folder / "config.json").write_text(json.dumps({"model_type": "novel", "vocab_size": 300}))
    (hub.folder / "model.safetensors").write_text("weights")
    for _ in range(2):
        tokenizer = Tokenizer.load("org/repo")
        assert (len(tokenizer), tokenizer.encode(TEXT)) == (300, original.encode(TEXT).ids)
        assert hub.downloads == ["tokenizer.json", "config.json"]


def test_a_gguf_on_the_hub_is_not_kept(hub, tmp_path, refused):  # noqa: F811
    hub.add("m-Q8_0.gguf")
    assert Tokenizer.load("org/repo:Q8_0").encode("hello") == [TOKENS.index("hello")]
    assert not list((tmp_path / "cache").rglob("*.gguf"))
    hub.gated = True
    with refused("org/repo", "gated"):
        Tokenizer.load("org/repo")


def test_a_download_stops_soon_after_the_metadata(tmp_path, monkeypatch, refused):
    monkeypatch.setattr(gguf_head, "FIRST_BYTES", 100)
    data = write_tiny(tmp_path / "m.gguf").read_bytes()
    chunks = (data[start : start + 64] for start in range(0, len(data), 64))
    assert gguf_head.read_gguf_head("m", chunks)["tokenizer.ggml.tokens"] == TOKENS
    assert len(b"".join(chunks)) > 0.95 * len(data)
    with refused("m: truncated"):
        gguf_head.read_gguf_head("m", iter([data[:1000]]))
