"""The tokens of `tokenizer.json` or `tokenizer.model`, as GGUF keys."""

import re
from pathlib import Path
from typing import Any

from gguf import Keys, TokenType

from lamina.loading.mapped_file import MappedFile
from lamina.loading.settings import Settings
from lamina.loading.transformers.pre_tokenizers import pre_tokenizer_name, steps

_Keys = Keys.Tokenizer
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# Fine-tunes often add such turn markers without calling them special.
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].*[|\uff5c]>|<unused.*>|<pad>|<mask>")
_SPACE = "\u2581"
_ADDED_SCORE = -1000.0
_PADDING_SCORE = -10000.0


class Vocabulary:
    """One entry for each row of the embeddings. Rows that no token names are unused."""

    def __init__(self, config: Settings) -> None:
        self._config = config
        size = config.setting("vocab_size", int)
        self.tokens = [f"[PAD{index}]" for index in range(size)]
        self.types = [int(TokenType.UNUSED)] * size
        self.scores = [_PADDING_SCORE] * size

    def put(self, index: int, token: str, type: int = TokenType.NORMAL, score: float = 0.0) -> None:
        if not 0 <= index < len(self.tokens):
            raise self._config.error(
                f"vocab_size is {len(self.tokens)}, but the tokenizer has the id {index}"
            )
        self.tokens[index], self.types[index], self.scores[index] = token, int(type), score

    def put_added(self, index: int, token: str, special: bool) -> None:
        if index >= len(self.tokens):  # often a padding token that was never given a row
            return
        if special or _LOOKS_SPECIAL.fullmatch(token):
            self.put(index, token, TokenType.CONTROL, _ADDED_SCORE)
        else:
            self.put(index, token.replace(_SPACE, " "), TokenType.USER_DEFINED, _ADDED_SCORE)


def is_byte_level(tokenizer: Settings) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps(tokenizer, "pre_tokenizer"))


def read_byte_level(tokenizer: Settings, vocabulary: Vocabulary) -> dict[str, Any]:
    model = _bpe_model(tokenizer)
    for token, index in model["vocab"].items():
        vocabulary.put(index, token)
    return {
        _Keys.MODEL: "gpt2",
        _Keys.PRE: pre_tokenizer_name(tokenizer),
        _Keys.ADD_PREFIX: False,
        _Keys.MERGES: [" ".join(pair) for pair in _merges(model)],
    }


def read_sentencepiece(path: Path, vocabulary: Vocabulary) -> dict[str, Any]:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    file = MappedFile(path)
    try:
        model = ModelProto.FromString(file.contents[:])
    except DecodeError:
        raise file.error("truncated, or not a SentencePiece model") from None
    if model.trainer_spec.model_type != model.trainer_spec.BPE or model.normalizer_spec.precompiled_charsmap:
        raise file.error("only SentencePiece models of the type BPE, with no normalization, are supported")
    for index, piece in enumerate(model.pieces):
        vocabulary.put(index, piece.piece, piece.type, piece.score)  # GGUF numbers the types alike
    ids = {_Keys.BOS_ID: model.trainer_spec.bos_id, _Keys.EOS_ID: model.trainer_spec.eos_id}
    keys = _sentencepiece_keys(vocabulary, model.normalizer_spec.add_dummy_prefix)
    return keys | {key: index for key, index in ids.items() if index >= 0}


def read_converted_sentencepiece(tokenizer: Settings, vocabulary: Vocabulary) -> dict[str, Any]:
    """A SentencePiece model of which only the `tokenizer.json` is left."""
    model = _bpe_model(tokenizer)
    found = steps(tokenizer, "normalizer", "pre_tokenizer")
    if not model.get("byte_fallback") or not all(map(_only_marks_spaces, found)):
        raise tokenizer.error("the tokenizer is neither byte-level nor SentencePiece with byte fallback")
    # The scores are lost, but only their order matters, and the merges keep it.
    merges = _merges(model)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    for token, index in model["vocab"].items():
        type = TokenType.BYTE if _BYTE.fullmatch(token) else TokenType.NORMAL
        vocabulary.put(index, token, type, -float(ranks.get(token, len(merges))))
    prefix = any(
        step["type"] == "Prepend" or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for step in found
    )
    return _sentencepiece_keys(vocabulary, prefix)


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    return _SPACE in (step.get("prepend"), step.get("content"), step.get("replacement"))


def _sentencepiece_keys(vocabulary: Vocabulary, space_prefix: bool) -> dict[str, Any]:
    return {
        _Keys.MODEL: "llama",
        _Keys.PRE: "default",
        _Keys.SCORES: vocabulary.scores,
        _Keys.ADD_PREFIX: space_prefix,
    }


def _bpe_model(tokenizer: Settings) -> dict[str, Any]:
    model = tokenizer.setting("model", dict)
    if model.get("type", "BPE") != "BPE":
        raise tokenizer.error(f"the tokenizer model {model['type']!r} is not supported, only BPE")
    return model


def _merges(model: dict[str, Any]) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
