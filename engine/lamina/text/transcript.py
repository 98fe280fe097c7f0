"""An output's text, token by token, watched for stop strings and banned phrases."""

import functools
from typing import Any, Literal

from lamina.text.tokenizer import Tokenizer

Phrases = dict[str, Any]  # a trie. Under the key "" is what a phrase that ends there does
Partial = tuple[Phrases, int]  # a phrase that the text may be in the middle of, and its characters so far
Verdict = Literal["stop", "turn", "ban"]


class Transcript:
    """A token is released once no phrase can reach back into it. Those after it may be cut or undone."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: list[int],
        stop: tuple[str, ...],
        banned: tuple[str, ...],
        turn_ends: tuple[str, ...],
    ) -> None:
        self.token_ids: list[int] = []
        self.texts: list[str] = []  # of each token
        self.released = 0
        self._tokenizer, self._before = tokenizer, [token for token in prompt_ids[-3:] if token >= 0]
        self._decoder, self._phrases = tokenizer.decoder(self._before), _trie(stop, banned, turn_ends)
        self._partials: list[list[Partial]] = [[]]  # before the first token that is held, and after each

    def push(self, token: int) -> tuple[Verdict, int] | None:
        """If this token completes a phrase: what the phrase does, and the index of its first token.

        A stop string is cut from the text, with whatever follows it.
        """
        text = self._decoder.push(token)
        self.token_ids.append(token)
        self.texts.append(text)
        if self._phrases:
            return self._watch(text)
        self.released += 1
        return None

    def back_up(self, count: int) -> None:
        """Keep only the first `count` tokens, among which are all that were released."""
        del self.token_ids[count:], self.texts[count:], self._partials[count - self.released + 1 :]
        self._decoder = self._tokenizer.decoder(self._before + self.token_ids[-3:])

    def finish(self) -> str:
        """Release every token. What is returned stands for a character that was left incomplete."""
        self.released = len(self.texts)
        return self._decoder.finish()

    def _watch(self, text: str) -> tuple[Verdict, int] | None:
        partials = self._partials[-1]
        for offset, character in enumerate(text):
            partials = [
                (node[character], length + 1)
                for node, length in (*partials, (self._phrases, 0))
                if character in node
            ]
            for node, length in partials:
                if "" in node:
                    held, start = self.texts[self.released :], self._cut(length + len(text) - offset - 1)
                    if node[""] == "ban":  # backing up may keep the phrase's first tokens
                        self.texts[self.released :] = held
                    return node[""], start
        self._partials.append(partials)
        if not partials and not self._decoder.pending:
            self.released, self._partials = len(self.texts), [[]]
        return None

    def _cut(self, characters: int) -> int:
        """Take characters off the end, and return the token in which the first of them began."""
        index = len(self.texts)
        while characters > 0:
            index -= 1
            text = self.texts[index]
            self.texts[index], characters = text[: max(0, len(text) - characters)], characters - len(text)
        self._decoder.finish()
        while not self.texts[index] and index > self.released and not self.texts[index - 1]:
            index -= 1  # the character's first bytes
        return index


@functools.lru_cache(maxsize=16)
def _trie(stop: tuple[str, ...], banned: tuple[str, ...], turn_ends: tuple[str, ...]) -> Phrases:
    root: Phrases = {}
    for verdict, phrases in (("stop", stop), ("turn", turn_ends), ("ban", banned)):
        for phrase in phrases:
            node = root
            for character in phrase:
                node = node.setdefault(character, {})
            node[""] = verdict
    return root
