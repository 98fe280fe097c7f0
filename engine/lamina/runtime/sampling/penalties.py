"""What a row's history costs each token. Negative ids stand for input embeddings, and cost nothing."""

import collections
import math
from collections.abc import Sequence

from lamina.options.sampling import MAX_HISTORY, SamplingOptions
from lamina.text import Tokenizer

MAX_DRY_PENALTY = 1e9  # finite, so that a token stays possible where a grammar allows no other


def penalties(
    options: SamplingOptions, tokens: Sequence[int], generated: int, tokenizer: Tokenizer
) -> tuple[dict[int, float], int]:
    """What to subtract from each token's logit, and how many, from the first, take the repetition penalty."""
    amounts: dict[int, float] = {}
    if options.repetition_penalty != 1:
        recent = set(_last(tokens, options.repetition_last_n)).difference(tokenizer.stop_reasons)
        amounts = {token: 0.0 for token in recent if token >= 0}
    repeated = len(amounts)
    if options.presence_penalty or options.frequency_penalty:
        for token, count in collections.Counter(_last(tokens, min(generated, MAX_HISTORY))).items():
            if token >= 0:
                amounts[token] = options.presence_penalty + options.frequency_penalty * count
    if options.dry_multiplier:
        for token, amount in _dry(options, _last(tokens, options.dry_last_n)[::-1], tokenizer).items():
            amounts[token] = amounts.get(token, 0.0) + amount
    return amounts, repeated


def _last(tokens: Sequence[int], count: int) -> Sequence[int]:
    return tokens[max(0, len(tokens) - count) :]


def _dry(options: SamplingOptions, newest_first: Sequence[int], tokenizer: Tokenizer) -> dict[int, float]:
    longest: dict[int, int] = {}  # for each token, the repeat that it would extend
    for start, length in _repeats(newest_first).items():
        if length >= options.dry_allowed_length and (token := newest_first[start - 1]) >= 0:
            longest[token] = max(length, longest.get(token, 0))
    if not longest:
        return {}
    breakers = [breaker.encode() for breaker in options.dry_sequence_breakers]
    unbroken = _unbroken(newest_first, max(longest.values()), breakers, tokenizer)
    if unbroken < options.dry_allowed_length:
        return {}

    def amount(length: int) -> float:
        growth = (min(length, unbroken) - options.dry_allowed_length) * math.log(options.dry_base)
        return math.exp(min(math.log(options.dry_multiplier) + growth, math.log(MAX_DRY_PENALTY)))

    return {
        token: amount(length)
        for token, length in longest.items()
        if not any(breaker in tokenizer.token_bytes(token) for breaker in breakers)
    }


def _repeats(tokens: Sequence[int]) -> dict[int, int]:
    """Each later place where the sequence starts over, and for how long. The Z algorithm, in linear time."""
    lengths: dict[int, int] = {}
    left = right = 0  # the match that reaches furthest
    for start in [place for place, token in enumerate(tokens) if token == tokens[0]][1:]:
        length = min(right - start, lengths[start - left]) if start < right else 1
        while start + length < len(tokens) and tokens[length] == tokens[start + length]:
            length += 1
        lengths[start] = length
        if start + length > right:
            left, right = start, start + length
    return lengths


def _unbroken(newest_first: Sequence[int], limit: int, breakers: list[bytes], tokenizer: Tokenizer) -> int:
    """How many tokens, up to `limit`, follow the last embedding or the last token in which a breaker ends."""
    reach, text, sizes, after = max(map(len, breakers), default=0), b"", [], math.inf
    for token in newest_first[: limit + reach]:  # a breaker may begin before the repeat does
        if token < 0 or after < math.inf:
            break
        piece = tokenizer.token_bytes(token)
        text = piece + text
        sizes.append(len(text))
        for breaker in breakers:
            if (start := text.rfind(breaker, 0, len(piece) + reach)) >= 0:
                after = min(after, len(text) - start - len(breaker))
    return min(limit, sum(size <= after for size in sizes))
