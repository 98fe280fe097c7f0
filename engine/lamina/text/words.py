"""Encoding each distinct word of a text once, which is most of the tokenizers' speed."""

import operator
import re
from collections.abc import Callable, Iterable
from functools import reduce

Encode = Callable[[str], list[int]]
BLOCK_CHARACTERS = 1 << 14  # so that a block's words are still in the CPU's cache when they are looked up
_JOINED = "\ud800"  # no valid text holds a surrogate


def encode_by_words(text: str, joins: re.Pattern[str] | None, encode: Encode) -> list[int]:
    """`encode(text)`, given that a token begins at each space but those that `joins` matches."""
    marked = joins.sub(_JOINED, text) if joins else text
    start = marked.find(" ")
    ids, words = encode(text if start < 0 else text[:start]), _Words(encode)
    while start >= 0:
        end = marked.find(" ", start + BLOCK_CHARACTERS)
        block = marked[start + 1 : None if end < 0 else end]
        reduce(operator.iconcat, map(words.__getitem__, block.split(" ")), ids)
        start = end
    return ids


def joins_in(tokens: Iterable[str], space: str) -> re.Pattern[str]:
    """The spaces that some token could join to the character before. `space` is how the tokens spell one."""
    inner = (token for token in tokens if space in token[1:])
    before = {token[at - 1] for token in inner for at in range(1, len(token)) if token[at] == space}
    # If the tokens are bytes, one beyond ASCII could be the end of any character beyond it.
    beyond_ascii = "" if "".join(before - {space}).isascii() else r"\x80-\U0010ffff"
    return re.compile(f" (?<=[ {beyond_ascii}{re.escape(''.join(sorted(before)))}] )")


class _Words(dict[str, tuple[int, ...]]):
    def __init__(self, encode: Encode) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> tuple[int, ...]:
        ids = self[word] = tuple(self._encode(" " + word.replace(_JOINED, " ")))
        return ids
