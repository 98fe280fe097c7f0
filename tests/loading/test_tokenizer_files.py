import json

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from lamina.loading import open_checkpoint
from lamina.loading.pre_tokenizers import PRE_TOKENIZERS

BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False)


def tokenizer_json(pre_tokenizer=BYTE_LEVEL, byte_fallback=False, **stages):
    """Ids 0 to 5 are plain, 6 to 8 are special, and 9 and 10 are added without being special."""
    vocabulary = {"a": 0, "b": 1, "c": 2, "ab": 3, "bc": 4, "<0x0A>": 5}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("b", "c"), ("a", "b")], byte_fallback=byte_fallback))
    tokenizer.add_special_tokens(["<s>", "</s>", "<end>"])
    tokenizer.add_tokens(["<|turn|>", "<think>"])
    for stage, step in {"pre_tokenizer": pre_tokenizer, **stages}.items():
        setattr(tokenizer, stage, step)
    return json.loads(tokenizer.to_str())


def split_then_bytes(regex):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(regex), "isolated"), bytes_only])


def keys_of(folder):
    metadata = open_checkpoint(folder).metadata
    return {
        k.removeprefix("tokenizer.").removeprefix("ggml."): v for k, v in metadata.items() if "token" in k
    }


def test_byte_level(make_folder):
    adds_bos = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 6)])
    files = {
        "tokenizer.json": tokenizer_json(
            post_processor=processors.Sequence([processors.ByteLevel(), adds_bos])
        ),
        "tokenizer_config.json": {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": "T"},
        "generation_config.json": {"eos_token_id": [8, 7, 9]},
    }
    keys = keys_of(make_folder(files=files, pad_token_id=-1))
    tokens, types = keys.pop("tokens"), keys.pop("token_type")
    assert len(tokens) == len(types) == 128
    assert tokens[4:12] == ["bc", "<0x0A>", "<s>", "</s>", "<end>", "<|turn|>", "<think>", "[PAD11]"]
    assert types[5:12] == [
        TokenType.NORMAL,
        *[TokenType.CONTROL] * 4,
        TokenType.USER_DEFINED,
        TokenType.UNUSED,
    ]
    assert keys == {
        "model": "gpt2",
        "pre": "gpt-2",
        "merges": ["b c", "a b"],
        "bos_token_id": 6,
        "eos_token_id": 7,
        "eot_token_id": 8,
        "eom_token_id": 9,
        "add_bos_token": True,
        "add_eos_token": False,
        "add_space_prefix": False,
        "chat_template": "T",
    }


@pytest.mark.parametrize(
    "name", ["smollm", "command-r", "llama-bpe", "smaug-bpe", "tekken", "qwen2", "gpt-4o"]
)
def test_pre_tokenizer_names(make_folder, name):
    family = PRE_TOKENIZERS[name]
    if len(family.patterns) == 2:
        steps = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), BYTE_LEVEL])
    else:
        steps = split_then_bytes(family.patterns[0])
    tokenizer = tokenizer_json(steps, normalizer=normalizers.NFC() if family.nfc else None)
    tokenizer["model"]["ignore_merges"] = family.ignore_merges
    keys = keys_of(make_folder(files={"tokenizer.json": tokenizer}))
    assert (keys["pre"], keys["add_bos_token"]) == (name, False)


def test_chat_templates(make_folder):
    templates = [{"name": "default", "template": "D"}, {"name": "tool_use", "template": "T"}]
    files = {"tokenizer.json": tokenizer_json(), "tokenizer_config.json": {"chat_template": templates}}
    folder = make_folder(files=files)
    keys = keys_of(folder)
    assert (keys["chat_template"], keys["chat_template.tool_use"]) == ("D", "T")
    (folder / "chat_template.jinja").write_text("é", encoding="utf-8-sig")
    assert keys_of(folder)["chat_template"] == "é"
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("U")
    assert keys_of(folder)["chat_template.tool_use"] == "U"


def test_sentencepiece_model(make_folder):
    folder = make_folder(files={"added_tokens.json": {"<extra>": 40, "<no row>": 128}}, eos_token_id=40)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the quick brown fox jumps over the lazy dog"]),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=40,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    keys = keys_of(folder)
    assert keys["tokens"][:42] == [*original.id_to_piece(list(range(40))), "<extra>", "[PAD41]"]
    assert keys["scores"][:40] == original.get_score(list(range(40)))
    assert keys["token_type"][:4] == [
        TokenType.UNKNOWN,
        TokenType.CONTROL,
        TokenType.CONTROL,
        TokenType.NORMAL,
    ]
    assert (keys["model"], keys["bos_token_id"], keys["eos_token_id"]) == ("llama", 1, 40)
    assert keys["add_bos_token"] and keys["add_space_prefix"]


@pytest.mark.parametrize("scheme", ["first", "never"])
def test_sentencepiece_scores_come_from_the_merges(make_folder, scheme):
    tokenizer = tokenizer_json(pre_tokenizers.Metaspace(prepend_scheme=scheme), byte_fallback=True)
    keys = keys_of(make_folder(files={"tokenizer.json": tokenizer}))
    assert keys["scores"][4] > keys["scores"][3]
    assert (keys["model"], keys["token_type"][5]) == ("llama", TokenType.BYTE)
    assert keys["add_space_prefix"] == (scheme == "first")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer.json": tokenizer_json(pre_tokenizers.Whitespace())}, "neither byte-level"),
        ({"tokenizer.json": tokenizer_json() | {"model": {"type": "WordLevel"}}}, "'WordLevel'"),
        ({"tokenizer.json": tokenizer_json() | {"model": {"type": "Unigram"}}}, "with the step ByteLevel"),
        ({"tokenizer.json": tokenizer_json() | {"model": {"vocab": {"a": 128}}}}, "has the id 128"),
        ({"tokenizer.json": tokenizer_json() | {"added_tokens": [1]}}, "malformed"),
        ({"tokenizer.model": "text"}, "not a SentencePiece model"),
        (
            {"tokenizer.json": tokenizer_json(), "generation_config.json": {"eos_token_id": [6, 7, 8, 9]}},
            "more than three",
        ),
    ],
)
def test_tokenizer_that_cannot_be_translated(make_folder, refused, files, cause):
    folder = make_folder(files=files)
    with refused(folder, cause):
        open_checkpoint(folder)
