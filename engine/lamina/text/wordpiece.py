"""BERT's WordPiece, run by the `tokenizers` library."""

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from lamina.text.vocabulary import SPACE, TokenType, Vocabulary
from lamina.text.words import encode_by_words


class WordPiece:
    add_bos = True
    add_eos = True
    space_prefix = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = tokens = vocabulary.tokens
        if (unknown := vocabulary.roles.get("unknown")) is None:
            raise vocabulary.error("the tokenizer is incomplete: tokenizer.ggml.unknown_token_id is missing")
        # GGUF marks the pieces that begin a word, and the library marks the others.
        ids = {
            tokens[token][1:] if tokens[token].startswith(SPACE) else "##" + tokens[token]: token
            for token in vocabulary.ids_of(TokenType.NORMAL)
        }
        # Few files say whether the model is cased, but only a cased one has capitals.
        lowercase = vocabulary.flag("normalizer.lowercase", "A" not in ids)
        self._lowercase = lowercase
        self._model = models.WordPiece(ids | {"[UNK]": unknown}, unk_token="[UNK]")
        self._tokenizer = Tokenizer(self._model)
        self._tokenizer.normalizer = normalizers.BertNormalizer(
            lowercase=lowercase, strip_accents=vocabulary.flag("normalizer.strip_accents", lowercase)
        )
        self._tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()

    def encode(self, text: str) -> list[int]:
        return encode_by_words(text, None, self._encode_word)

    def _encode_word(self, word: str) -> list[int]:
        word = word.removeprefix(" ")
        if word.isascii() and word.isalnum():  # there is nothing to split, and splitting costs most
            return [token.id for token in self._model.tokenize(word.lower() if self._lowercase else word)]
        return self._tokenizer.encode(word).ids

    def token_bytes(self, token: int) -> bytes:
        text = self._tokens[token]
        return (" " + text[1:] if text.startswith(SPACE) else text).encode()
