"""The tokens of `tokenizer.json` or `tokenizer.model`, as GGUF keys."""

import base64
import re
from pathlib import Path
from typing import Any

from gguf import Keys, TokenType

from lamina.loading.mapped_file import MappedFile
from lamina.loading.settings import Settings
from lamina.loading.transformers.pre_tokenizers import pre_tokenizer_keys, steps

_Keys = Keys.Tokenizer
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# Fine-tunes often add such turn markers without calling them special.
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].*[|\uff5c]>|<unused.*>|<pad>|<mask>")
_SPACE = "\u2581"
_ADDED_SCORE = -1000.0
_PADDING_SCORE = -10000.0
MAX_TOKENS = 1 << 22


class Vocabulary:
    """One entry for each row of the embeddings, if their count is known. Rows with no token are unused."""

    def __init__(self, config: Settings) -> None:
        self._config = config
        self._size = config.setting("vocab_size", int, None)
        self.tokens: list[str] = []
        self.types: list[int] = []
        self.scores: list[float] = []
        self._grow(self._size or 0)

    def _grow(self, size: int) -> None:
        if size > MAX_TOKENS:
            raise self._config.error(f"the vocabulary has {size:,} tokens, and the limit is {MAX_TOKENS:,}")
        added = range(len(self.tokens), size)
        self.tokens += [f"[PAD{index}]" for index in added]
        self.types += [int(TokenType.UNUSED)] * len(added)
        self.scores += [_PADDING_SCORE] * len(added)

    def put(self, index: int, token: str, type: int = TokenType.NORMAL, score: float = 0.0) -> None:
        if self._size is None and index >= len(self.tokens):
            self._grow(index + 1)
        if not 0 <= index < len(self.tokens):
            raise self._config.error(
                f"vocab_size is {len(self.tokens)}, but the tokenizer has the id {index}"
            )
        self.tokens[index], self.types[index], self.scores[index] = token, int(type), score

    def put_added(self, index: int, token: str, special: bool) -> None:
        if self._size is not None and index >= self._size:  # often a padding token that never got a row
            return
        if special or _LOOKS_SPECIAL.fullmatch(token):
            self.put(index, token, TokenType.CONTROL, _ADDED_SCORE)
        else:
            self.put(index, token.replace(_SPACE, " "), TokenType.USER_DEFINED, _ADDED_SCORE)


def is_byte_level(tokenizer: Settings) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps(tokenizer, "pre_tokenizer"))


def read_tokenizer_json(tokenizer: Settings, vocabulary: Vocabulary) -> dict[str, Any]:
    model = tokenizer.setting("model", dict)
    # Old files leave out the type.
    guess = "Unigram" if "unk_id" in model else "WordPiece" if "max_input_chars_per_word" in model else "BPE"
    match kind := model.get("type", guess):
        case "BPE":
            if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
                raise tokenizer.error("BPE that marks the parts or the ends of words is not supported")
            read = _read_byte_level if is_byte_level(tokenizer) else _read_converted_sentencepiece
        case "Unigram":
            read = _read_unigram
        case "WordPiece":
            read = _read_wordpiece
        case _:
            raise tokenizer.error(f"the tokenizer model {kind!r} is not one of BPE, Unigram and WordPiece")
    return read(tokenizer, model, vocabulary)


def _read_byte_level(tokenizer: Settings, model: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    for token, index in model["vocab"].items():
        vocabulary.put(index, token)
    return {
        _Keys.MODEL: "gpt2",
        **pre_tokenizer_keys(tokenizer),
        _Keys.ADD_PREFIX: False,
        _Keys.MERGES: [" ".join(pair) for pair in _merges(model)],
    }


def _read_wordpiece(tokenizer: Settings, model: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    match steps(tokenizer, "normalizer", "pre_tokenizer"), model["continuing_subword_prefix"]:
        case [{"clean_text": True, "handle_chinese_chars": True} as bert, {"type": "BertPreTokenizer"}], "##":
            lowercase, strip_accents = bert["lowercase"], bert.get("strip_accents")
        case _:
            raise tokenizer.error("WordPiece is supported only with BERT's normalizer and pre-tokenizer")
    for token, index in model["vocab"].items():
        vocabulary.put(index, token[2:] if token.startswith("##") else _SPACE + token)
    return {
        _Keys.MODEL: "bert",
        _Keys.UNK_ID: model["vocab"][model["unk_token"]],
        "tokenizer.ggml.normalizer.lowercase": lowercase,
        "tokenizer.ggml.normalizer.strip_accents": lowercase if strip_accents is None else strip_accents,
    }


def _read_unigram(tokenizer: Settings, model: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    table, trims, found = b"", False, steps(tokenizer, "normalizer", "pre_tokenizer")
    for step in found:
        if step["type"] == "Precompiled":
            table = base64.b64decode(step["precompiled_charsmap"] or "")
        elif step["type"] in ("WhitespaceSplit", "Strip") or step.get("pattern") == {"Regex": " {2,}"}:
            trims = True
        elif not _only_marks_spaces(step):
            raise tokenizer.error(f"Unigram is not supported with the step {step['type']}")
    for index, (token, score) in enumerate(model["vocab"]):
        vocabulary.put(index, token, _piece_type(token), float(score))
    unknown = {} if model.get("unk_id") is None else {_Keys.UNK_ID: model["unk_id"]}
    return _unigram_keys(vocabulary, _has_space_prefix(found), trims, table) | unknown


def read_sentencepiece(path: Path, vocabulary: Vocabulary) -> dict[str, Any]:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    file = MappedFile(path)
    try:
        model = ModelProto.FromString(file.contents[:])
    except DecodeError:
        raise file.error("truncated, or not a SentencePiece model") from None
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    is_unigram = trainer.model_type == trainer.UNIGRAM
    if not is_unigram and (trainer.model_type != trainer.BPE or normalizer.precompiled_charsmap):
        raise file.error("a SentencePiece model must be Unigram, or BPE with no normalization")
    for index, piece in enumerate(model.pieces):
        vocabulary.put(index, piece.piece, piece.type, piece.score)  # GGUF numbers the types alike
    prefix, trims = normalizer.add_dummy_prefix, normalizer.remove_extra_whitespaces
    if is_unigram:
        keys = _unigram_keys(vocabulary, prefix, trims, normalizer.precompiled_charsmap)
    else:
        keys = _sentencepiece_keys(vocabulary, prefix)
    ids = {_Keys.BOS_ID: trainer.bos_id, _Keys.EOS_ID: trainer.eos_id}
    return keys | {key: index for key, index in ids.items() if index >= 0}


def _read_converted_sentencepiece(
    tokenizer: Settings, model: dict[str, Any], vocabulary: Vocabulary
) -> dict[str, Any]:
    """A SentencePiece model of which only the `tokenizer.json` is left."""
    found = steps(tokenizer, "normalizer", "pre_tokenizer")
    if not model.get("byte_fallback") or not all(map(_only_marks_spaces, found)):
        raise tokenizer.error("the tokenizer is neither byte-level nor SentencePiece with byte fallback")
    # The scores are lost, but only their order matters, and the merges keep it.
    merges = _merges(model)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    for token, index in model["vocab"].items():
        vocabulary.put(index, token, _piece_type(token), -float(ranks.get(token, len(merges))))
    return _sentencepiece_keys(vocabulary, _has_space_prefix(found))


def _piece_type(token: str) -> TokenType:
    return TokenType.BYTE if _BYTE.fullmatch(token) else TokenType.NORMAL


def _has_space_prefix(found: list[dict[str, Any]]) -> bool:
    return any(
        step["type"] == "Prepend"
        or (
            step["type"] == "Metaspace"
            and step.get("prepend_scheme") != "never"
            and step.get("add_prefix_space", True)
        )
        for step in found
    )


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    if step.get("pattern") == {"String": " "} and step["type"] == "Split":
        return True  # Gemma's, which comes when no space is left to split at
    return _SPACE in (step.get("prepend"), step.get("content"), step.get("replacement"))


def _sentencepiece_keys(vocabulary: Vocabulary, space_prefix: bool) -> dict[str, Any]:
    return {
        _Keys.MODEL: "llama",
        _Keys.PRE: "default",
        _Keys.SCORES: vocabulary.scores,
        _Keys.ADD_PREFIX: space_prefix,
    }


def _unigram_keys(vocabulary: Vocabulary, space_prefix: bool, trims: bool, table: bytes) -> dict[str, Any]:
    keys = _sentencepiece_keys(vocabulary, space_prefix) | {_Keys.MODEL: "t5", _Keys.REMOVE_EXTRA_WS: trims}
    return keys | ({_Keys.PRECOMPILED_CHARSMAP: list(table)} if table else {})


def _merges(model: dict[str, Any]) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
