"""Ids to text, one at a time."""

import codecs
from collections.abc import Sequence

from lamina.text.codec import Codec
from lamina.text.vocabulary import TokenType, Vocabulary

_TEXTLESS = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)


class StreamDecoder:
    """Gives each character as soon as its last byte arrives. Made by `Tokenizer.decoder`."""

    def __init__(
        self, vocabulary: Vocabulary, codec: Codec, prompt_ids: Sequence[int], special: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._codec = codec
        self._special = special
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._starts_text = True
        # The prompt may end inside a character, which has at most three bytes before its last.
        for token in prompt_ids[-3:]:
            self.push(token)

    def push(self, token: int) -> str:
        """The text that this token completes, which may be empty."""
        token = self._vocabulary.check_id(token)
        if self._vocabulary.types[token] in _TEXTLESS:
            self._starts_text = True
            return self._utf8.decode(self._vocabulary.tokens[token].encode()) if self._special else ""
        data = self._codec.token_bytes(token)
        if self._starts_text and self._codec.space_prefix:
            data = data.removeprefix(b" ")
        self._starts_text = False
        return self._utf8.decode(data)

    def finish(self) -> str:
        """U+FFFD if the ids ended inside a character, else nothing."""
        return self._utf8.decode(b"", final=True)
