"""One request's place in its constraints."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from lamina.errors import LaminaError
from lamina.text.constraints.cursor import Cursor, Grammar
from lamina.text.constraints.tokens import Tokens, has


class Matcher:
    """Made by `Constraints.compile`. One thread at a time may use it."""

    def __init__(
        self,
        tokens: Tokens,
        grammar: Grammar | None,
        scripts: Grammar | None,
        prompt_ids: Sequence[int],
        ignore_eos: bool,
    ) -> None:
        self._tokens = tokens
        self._grammar = Cursor(grammar) if grammar else None
        self._scripts = Cursor(scripts) if scripts else None
        self._ignore_eos = ignore_eos
        self._prompt_end = list(prompt_ids[-1:])
        self._output: list[int] = []
        self._mask: np.ndarray | None = None

    def mask(self) -> np.ndarray:
        """Read-only uint32 words, with bit `id % 32` of word `id // 32` set if that token may come next."""
        if not np.count_nonzero(mask := self._allowed()):
            raise self._dead_end()
        return mask

    def accept(self, token: int) -> None:
        """Moves past a token that the mask allows."""
        tokens = self._tokens
        if self._grammar:
            if token in tokens.tokenizer.stop_reasons and self._grammar.may_end:
                self._grammar.advance(None)
            elif self._drops_space():
                self._grammar.advance(None if token in tokens.blanks else tokens.unspaced.item(token))
            else:
                self._grammar.advance(token)
        if self._scripts:
            self._scripts.advance(None if has(tokens.textless, token) else token)
        self._output.append(token)
        self._mask = None

    def rollback(self, count: int) -> None:
        """Undoes the last `count` tokens."""
        if not 0 <= count <= len(self._output):
            raise ValueError(f"cannot undo {count} of {len(self._output)} tokens")
        if count:
            for cursor in self._cursors:
                cursor.rollback(count)
            del self._output[-count:]
            self._mask = None

    def fork(self) -> Self:
        """One at the same place, which goes on by itself."""
        fork = copy.copy(self)
        fork._grammar, fork._scripts = (cursor and cursor.fork() for cursor in (self._grammar, self._scripts))
        fork._output = self._output.copy()
        return fork

    @property
    def _cursors(self) -> list[Cursor]:
        return [cursor for cursor in (self._grammar, self._scripts) if cursor]

    def _allowed(self) -> np.ndarray:
        if self._mask is None:
            mask = self._grammar_mask(self._grammar) if self._grammar else self._tokens.real
            if self._scripts:
                mask = mask & self._scripts_mask(self._scripts)
            if self._ignore_eos and self._grammar and (going_on := mask & ~self._tokens.stops).any():
                mask = going_on
            mask.flags.writeable = False
            self._mask = mask
        return self._mask

    def _grammar_mask(self, cursor: Cursor) -> np.ndarray:
        tokens = self._tokens
        allowed = cursor.allowed()
        mask = allowed[: tokens.words]
        if self._drops_space():
            bits = np.unpackbits(allowed.view(np.uint8), bitorder="little")[tokens.unspaced]
            mask = np.packbits(bits, bitorder="little").view(np.uint32)
            # A lone space spells nothing here, so it may come before any text.
            if ((mask | allowed[: tokens.words]) & ~tokens.textless).any():
                mask |= tokens.mask_of(tokens.blanks)
        if has(allowed, tokens.end):  # either the grammar may end, or it allows "any token"
            mask &= tokens.real
            mask = mask | tokens.stops if cursor.may_end else mask & ~tokens.stops
        return mask

    def _scripts_mask(self, cursor: Cursor) -> np.ndarray:
        if cursor.may_end:  # between characters, where the same tokens are always allowed
            return cursor.grammar.first_mask[: self._tokens.words] | self._tokens.textless
        return cursor.allowed()[: self._tokens.words]

    def _drops_space(self) -> bool:
        return self._tokens.drops_space(self._output or self._prompt_end)

    def _dead_end(self) -> LaminaError:
        names = " and ".join(cursor.grammar.kind for cursor in self._cursors)
        text = self._tokens.tokenizer.decode(self._output[-8:])
        return LaminaError(f"{names}: no token can {f'follow {text!r}' if text else 'start the output'}")
