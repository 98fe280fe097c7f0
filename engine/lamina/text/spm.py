"""SentencePiece BPE with byte fallback (SPM), run by the `sentencepiece` library."""

from typing import Any

from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from lamina.text.vocabulary import TokenType, Vocabulary

_BYTE_OF = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
# No piece can be this, as pieces spell a space with U+2581.
_UNKNOWN = "<no piece>"


class SentencePiece:
    add_bos = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.space_prefix = vocabulary.flag("add_space_prefix", True)
        self._vocabulary = vocabulary
        scores = vocabulary.array("scores", float, int, per_token=True)

        schema: Any = sentencepiece_model_pb2  # its classes are made at import, unseen by type checkers
        model = schema.ModelProto()
        model.trainer_spec.model_type = schema.TrainerSpec.BPE
        model.normalizer_spec.add_dummy_prefix = False
        model.normalizer_spec.remove_extra_whitespaces = False
        # The library refuses a repeated or empty piece, and any count of unknown tokens but one.
        # Real files break these rules, so it gets only the pieces of text, under ids of its own.
        model.pieces.add(piece=_UNKNOWN, type=TokenType.UNKNOWN)
        self._ids = [vocabulary.roles.get("unknown", next(iter(vocabulary.ids_of(TokenType.UNKNOWN)), -1))]
        seen = {""}
        for token in vocabulary.ids_of(TokenType.NORMAL, TokenType.BYTE):
            text = vocabulary.tokens[token]
            if text not in seen and "\0" not in text:
                seen.add(text)
                kind = TokenType.BYTE if text in _BYTE_OF else vocabulary.types[token]
                model.pieces.add(piece=text, score=scores[token], type=kind)
                self._ids.append(token)
        model.trainer_spec.byte_fallback = not seen.isdisjoint(_BYTE_OF)
        if not model.trainer_spec.byte_fallback and self._ids[0] < 0:
            raise vocabulary.error("the SPM vocabulary has neither byte tokens nor an unknown token")
        try:
            self._processor = SentencePieceProcessor(model_proto=model.SerializeToString())
        except (RuntimeError, ValueError) as error:
            raise vocabulary.error(f"the SPM vocabulary is malformed: {str(error)!r}") from error

    def encode(self, text: str) -> list[int]:
        return [self._ids[piece] for piece in self._processor.encode(text)]

    def token_bytes(self, token: int) -> bytes:
        text = self._vocabulary.tokens[token]
        return _BYTE_OF.get(text) or text.replace("▁", " ").encode()
