"""Ids to text, one at a time."""

from codecs import utf_8_decode
from collections.abc import Iterable

from lamina.text.codec import Codec
from lamina.text.vocabulary import TEXTLESS, Vocabulary


class TokenTable(dict[int, tuple[bytes, bool]]):
    """Each token's bytes, and whether to drop a space that follows. Filled on demand, so loading is quick."""

    def __init__(self, vocabulary: Vocabulary, codec: Codec, special: bool) -> None:
        self.space_prefix = codec.space_prefix
        self._vocabulary, self._codec, self._special = vocabulary, codec, special

    def __missing__(self, token: int) -> tuple[bytes, bool]:
        vocabulary = self._vocabulary
        token = vocabulary.check_id(token)
        if vocabulary.types[token] in TEXTLESS:
            continues = token in (vocabulary.roles.get("fim_suf"), vocabulary.roles.get("fim_mid"))
            spelling = vocabulary.tokens[token].encode() if self._special else b""
            # The unknown token stands for text, so a space after it is the text's own.
            continues = continues or (token == vocabulary.roles.get("unknown") and not self._special)
            self[token] = spelling, self.space_prefix and not continues
        else:
            self[token] = self._codec.token_bytes(token), False
        return self[token]


class StreamDecoder:
    """Gives each character as soon as its last byte arrives. Made by `Tokenizer.decoder`."""

    def __init__(self, table: TokenTable, last_ids: Iterable[int] = ()) -> None:
        self._table = table
        self._held = b""
        self._drops_space = table.space_prefix
        for token in last_ids:
            self.push(token)

    @property
    def pending(self) -> bool:
        """Whether the ids so far end inside a character."""
        return bool(self._held)

    def push(self, token: int) -> str:
        """The text that this token completes, which may be empty."""
        data, drops_next_space = self._table[token]
        if self._drops_space:
            data = data.removeprefix(b" ")
        self._drops_space = drops_next_space
        data = self._held + data
        text, used = utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def finish(self) -> str:
        """U+FFFD if the ids ended inside a character, else nothing."""
        held, self._held = self._held, b""
        return held.decode(errors="replace")
