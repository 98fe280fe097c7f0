"""Stop strings, whose tokens a completion keeps and a reply's log-probabilities leave out."""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import AsyncIterator
from typing import NamedTuple

from lamina.results import Completion, Piece
from lamina.text import Tokenizer


class Stop(NamedTuple):
    word: str  # empty if none ended the completion
    tokens_before: int  # with one that has text on both sides of its start


def find_stop(tokenizer: Tokenizer, ended: Completion) -> Stop:
    ids = ended.token_ids
    if ended.stop_reason != "stop":
        return Stop("", len(ids))
    texts = list(map(tokenizer.decoder(ended.prompt_ids).push, ids))
    text = "".join(texts)
    if not (found := [word for word in ended.settings.stop if word in text]):  # a control token has no text
        return Stop(tokenizer.piece(ids[-1]), len(ids) - 1)
    word = min(found, key=lambda word: (text.index(word) + len(word), -len(word)))
    return Stop(word, bisect.bisect_left([0, *itertools.accumulate(map(len, texts))], text.index(word)))


def before_stop[Output: (Completion, Piece)](output: Output, count: int) -> Output:
    """With the log-probabilities of only so many of its tokens."""
    if output.logprobs is None:
        return output
    return dataclasses.replace(output, logprobs=output.logprobs[: max(count, 0)])


async def pieces_before_stop(tokenizer: Tokenizer, pieces: AsyncIterator[Piece]) -> AsyncIterator[Piece]:
    """A piece with nothing to show may be part of a stop string, and so waits for the next that has."""
    held = collections.defaultdict[int, list[Piece]](list)
    async for piece in pieces:
        held[piece.index].append(piece)
        if ended := piece.completion:
            own = held.pop(piece.index)
            left = find_stop(tokenizer, ended).tokens_before - len(ended.token_ids)
            left += sum(len(one.token_ids) for one in own)
            for one in own:
                yield before_stop(one, left)
                left -= len(one.token_ids)
        elif piece.text or piece.reasoning or piece.tool_calls:
            for one in held.pop(piece.index):
                yield one
