"""RWKV's "world" tokenizer: at each byte, the longest token that matches."""

import re

from lamina.text.vocabulary import TokenType, Vocabulary
from lamina.text.words import encode_by_words, joins_in

# Tokens are spelled as Python prints bytes.
_ESCAPE = re.compile(rb"\\(x[0-9a-f]{2}|.)", re.DOTALL)
_ESCAPED = {b"t": b"\t", b"n": b"\n", b"r": b"\r"} | {b"x%02x" % byte: bytes([byte]) for byte in range(256)}
_PREFIX_ONLY = -1
MAX_TOKEN_BYTES = 1024


class LongestMatch:
    add_bos = False
    add_eos = False
    space_prefix = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        ids = {self.token_bytes(token): token for token in vocabulary.ids_of(TokenType.NORMAL)}
        if max(map(len, ids), default=0) > MAX_TOKEN_BYTES:
            raise vocabulary.error(f"a token is longer than the limit of {MAX_TOKEN_BYTES} bytes")
        self._trie = {data[:end]: _PREFIX_ONLY for data in ids for end in range(1, len(data))} | ids
        self._joins = joins_in((data.decode("latin-1") for data in ids), " ")

    def encode(self, text: str) -> list[int]:
        return encode_by_words(text, self._joins, self._encode_word)

    def _encode_word(self, word: str) -> list[int]:
        data, ids, done = word.encode(), [], 0
        while done < len(data):
            start, longest = done, None
            for end in range(start + 1, len(data) + 1):
                if (token := self._trie.get(data[start:end])) is None:
                    break
                if token != _PREFIX_ONLY:
                    longest, done = token, end
            if longest is None:
                raise self._vocabulary.error(f"the vocabulary has no token for the byte {data[start]:#04x}")
            ids.append(longest)
        return ids

    def token_bytes(self, token: int) -> bytes:
        spelled = self._vocabulary.tokens[token].encode()
        return _ESCAPE.sub(lambda match: _ESCAPED.get(match[1], match[1]), spelled)
