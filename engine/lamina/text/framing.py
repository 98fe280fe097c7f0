"""The ids that an embedding model or a reranker reads: a text or a pair, with the tokens around them."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lamina.errors import ContextError, LaminaError
from lamina.text.tokenizer import Tokenizer

RERANK_TEMPLATE = "tokenizer.chat_template.rerank"


class Framed(NamedTuple):
    ids: np.ndarray
    second: int  # where the second text of a pair begins, for a model that has token types


class Framer:
    """Nothing that it returns is longer than `context`. Truncation keeps the tokens that end a text."""

    def __init__(self, tokenizer: Tokenizer, metadata: Mapping[str, Any], context: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._template = metadata.get(RERANK_TEMPLATE)
        self._before = tokenizer.encode("", add_eos=False)
        self._after = tokenizer.encode("")[len(self._before) :]
        # BERT puts one separator between two texts, and RoBERTa two.
        self._between = self._after * (1 if metadata.get("tokenizer.ggml.model") == "bert" else 2)

    def text(self, given: Any, prefix: str, truncate: bool) -> Framed:
        """Ids are taken as they are."""
        if isinstance(given, str):
            return self._fitted(self._tokenizer.encode(prefix + given), self._after, truncate)
        if not isinstance(given, list | tuple) and not getattr(given, "ndim", 0):
            raise LaminaError(f"a text is a string or a list of ids, not of type {type(given).__name__}")
        if prefix:
            raise LaminaError("a prefix cannot be put before ids")
        ids = self._tokenizer.check_ids(given)
        return self._fitted(ids, self._after if ids[-1:] == self._after else [], truncate)

    def pair(self, query: str, document: str, truncate: bool) -> Framed:
        if isinstance(self._template, str):
            fill = functools.partial(self._tokenizer.fill, self._template, query=query)
            ids = fill(document=document)
            if len(ids) > self._context and len(fill(document="")) >= self._context:
                raise LaminaError(f"the query leaves it no room in the context of {self._context} tokens")
            ending = re.split(r"\{(?:query|document)\}", self._template)[-1]
            return self._fitted(ids, self._tokenizer.encode(ending, add_bos=False, special=True), truncate)
        first, second = (self._tokenizer.encode(text, add_bos=False) for text in (query, document))
        room = self._context - len(self._before + self._between + self._after)
        if truncate and len(first) + len(second) > room >= 2:  # from the longer one, as transformers does
            shorter, longer = sorted((first, second), key=len)
            del shorter[room // 2 :]
            del longer[room - len(shorter) :]
        opening = self._before + first + self._between
        return self._fitted(opening + second + self._after, [], False)._replace(second=len(opening))

    def _fitted(self, ids: list[int], ending: list[int], truncate: bool) -> Framed:
        if not ids:
            raise LaminaError("it is empty, and this model puts no token around a text")
        if len(ids) > self._context:
            if not truncate or len(ending) >= self._context:
                advice = "shorten it, raise context or set truncate"
                raise ContextError(f"it has {len(ids)} tokens, but the context is {self._context}; {advice}")
            ids = ids[: self._context - len(ending)] + ending
        return Framed(np.array(ids, np.int32), len(ids))
