"""A compiled grammar, which requests share, and a place in it, which they do not."""

import copy
from functools import cached_property
from typing import Self

import numpy as np
lazy from llguidance import LLMatcher

from lamina.errors import LaminaError
from lamina.text.constraints.guidance import new_parser, one_line
from lamina.text.constraints.tokens import Tokens


class Grammar:
    """`kind` is the option that gave the grammar, for errors."""

    def __init__(self, tokens: Tokens, kind: str, lark: str) -> None:
        self.tokens = tokens
        self.kind = kind
        self._lark = lark
        self.renew()

    def renew(self) -> LLMatcher:
        """Compiles the grammar. Copies of `start` share its lexer, which grows as they use it."""
        start = new_parser(self.tokens.guidance, self._lark)
        if start.is_error():
            raise LaminaError(f"{self.kind}: {one_line(start.get_error(), self.kind == 'lark')}")
        self.start = start
        return start

    @cached_property
    def first_mask(self) -> np.ndarray:
        return Cursor(self).allowed()


class Cursor:
    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self._steps: list[int | None] = []
        self._checkpoint = (0, grammar.start)

    @cached_property
    def _parser(self) -> LLMatcher:
        # Not before it is needed, so that a request in a queue holds next to nothing.
        done, parser = self._checkpoint
        parser = parser.deep_copy()
        if tokens := [token for token in self._steps[done:] if token is not None]:
            parser.consume_tokens(tokens)
            self._checkpoint = (len(self._steps), parser.deep_copy())
        return parser

    @property
    def may_end(self) -> bool:
        return self._parser.is_accepting()

    def allowed(self) -> np.ndarray:
        mask = self.grammar.tokens.allowed(self._parser)
        if self._parser.is_error():
            self._start_over()
            mask = self.grammar.tokens.allowed(self._parser)
            self._check()
        return mask

    def advance(self, token: int | None) -> None:
        """None stands for a token that the grammar does not see."""
        parser = self._parser
        self._steps.append(token)
        if token is not None and not parser.consume_token(token):
            self._start_over()
            self._check()

    def rollback(self, count: int) -> None:
        # By replay. llguidance's own rollback fails on some grammars, and on tokens that are named by id.
        del self._steps[-count:]
        if self._checkpoint[0] > len(self._steps):
            self._checkpoint = (0, self.grammar.start)
        vars(self).pop("_parser", None)

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._steps, fork._parser = self._steps.copy(), self._parser.deep_copy()
        return fork

    def _start_over(self) -> None:
        """Other requests may have filled or broken the shared lexer, which must not fail this one."""
        self._checkpoint = (0, self.grammar.renew())
        del self._parser

    def _check(self) -> None:
        if self._parser.is_error():
            fault = one_line(self._parser.get_error())
            cause = "no token fits" if fault.startswith("NoExtension") else fault
            raise LaminaError(f"{self.grammar.kind}: {cause}, at token {len(self._steps)} of the output")
