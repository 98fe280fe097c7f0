"""Finding the tokens that are matched whole, before any splitting or merging."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property


class Spellings:
    def __init__(self, ids: Mapping[str, int]) -> None:
        self._ids = {text: token for text, token in ids.items() if text}
        self._lengths = sorted({len(text) for text in self._ids}, reverse=True)
        # Thousands of spellings are slow to compile into one pattern, but they begin in few ways.
        openings = sorted({re.escape(text[:2]) for text in self._ids})
        self._opening = re.compile("|".join(openings))

    def split(self, text: str) -> Iterator[str | int]:
        """The text as ids and the runs between them. The leftmost spelling wins, then the longest."""
        done = 0
        for start, spelling in self._find(text):
            if start >= done:
                if start > done:
                    yield text[done:start]
                yield self._ids[spelling]
                done = start + len(spelling)
        if done < len(text):
            yield text[done:]

    def starts(self, text: str) -> list[int]:
        """Where a spelling begins, or would begin if the text were trimmed and more followed it."""
        text = text.rstrip() or text
        tail = range(max(0, len(text) - max(self._lengths, default=0)), len(text))
        unfinished = {start for start in tail if text[start:] in self._prefixes}
        return sorted(unfinished.union(start for start, _ in self._find(text)))

    @cached_property
    def _prefixes(self) -> set[str]:
        # A spelling that begins with a letter would match the end of ordinary words, such as a role.
        return {text[:end] for text in self._ids if not text[0].isalnum() for end in range(1, len(text))}

    def _find(self, text: str) -> Iterator[tuple[int, str]]:
        start = -1
        while self._ids and (opening := self._opening.search(text, start + 1)):
            start = opening.start()
            for length in self._lengths:
                if (spelling := text[start : start + length]) in self._ids:
                    yield start, spelling
                    break
