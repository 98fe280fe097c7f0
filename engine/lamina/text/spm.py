"""SentencePiece's two models, BPE (SPM) and Unigram, run by the `sentencepiece` library."""

from typing import Any

from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from lamina.text.vocabulary import BYTE_TOKENS, SPACE, TokenType, Vocabulary, spaced_bytes
from lamina.text.words import encode_by_words, joins_in

_SCHEMA: Any = sentencepiece_model_pb2  # its classes are made at import, unseen by type checkers
# No piece can be this, as pieces spell a space with U+2581.
_UNKNOWN = "<no piece>"


class _Pieces:
    def __init__(self, vocabulary: Vocabulary, model_type: str, **normalizer: Any) -> None:
        self._tokens = vocabulary.tokens
        scores = vocabulary.array("scores", float, int, per_token=True)
        model = _SCHEMA.ModelProto(trainer_spec={"model_type": model_type}, normalizer_spec=normalizer)
        # The library refuses a repeated or empty piece, and any count of unknown tokens but one.
        # Real files break these rules, so it gets only the pieces of text, under ids of its own.
        model.pieces.add(piece=_UNKNOWN, type=TokenType.UNKNOWN)
        self._ids = [vocabulary.roles.get("unknown", next(iter(vocabulary.ids_of(TokenType.UNKNOWN)), -1))]
        seen = {""}
        for token in vocabulary.ids_of(TokenType.NORMAL, TokenType.BYTE):
            text = vocabulary.tokens[token]
            if text not in seen and "\0" not in text:
                seen.add(text)
                kind = TokenType.BYTE if text in BYTE_TOKENS else vocabulary.types[token]
                model.pieces.add(piece=text, score=scores[token], type=kind)
                self._ids.append(token)
        model.trainer_spec.byte_fallback = not seen.isdisjoint(BYTE_TOKENS)
        if not model.trainer_spec.byte_fallback and self._ids[0] < 0:
            raise vocabulary.error("the vocabulary has neither byte tokens nor an unknown token")
        try:
            self._processor = SentencePieceProcessor(model_proto=model.SerializeToString())
        except (RuntimeError, ValueError) as error:
            raise vocabulary.error(f"the SentencePiece vocabulary is malformed: {str(error)!r}") from error

    def encode(self, text: str) -> list[int]:
        return [self._ids[piece] for piece in self._processor.encode(text)]

    def token_bytes(self, token: int) -> bytes:
        return spaced_bytes(self._tokens[token])


class SentencePiece(_Pieces):
    add_bos = True
    add_eos = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, "BPE", add_dummy_prefix=False, remove_extra_whitespaces=False)
        self.space_prefix = vocabulary.flag("add_space_prefix", True)
        # Unknown characters in a row are one token, so an unknown space is no place to cut.
        self._joins = joins_in(vocabulary.tokens, SPACE) if SPACE in vocabulary.tokens else None

    def encode(self, text: str) -> list[int]:
        encode = super().encode
        return encode(text) if self._joins is None else encode_by_words(text, self._joins, encode)


class Unigram(_Pieces):
    add_bos = False
    add_eos = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.space_prefix = vocabulary.flag("add_space_prefix", True)
        trims = vocabulary.flag("remove_extra_whitespaces", False)
        has_table = vocabulary.setting("precompiled_charsmap", list) is not None
        table = vocabulary.array("precompiled_charsmap", int) if has_table else []
        super().__init__(
            vocabulary,
            "UNIGRAM",
            add_dummy_prefix=self.space_prefix and trims,  # to put back the space that trimming takes
            remove_extra_whitespaces=trims,
            precompiled_charsmap=bytes(byte & 0xFF for byte in table),  # some files store it signed
        )
