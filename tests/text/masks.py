"""Drives a matcher as a sampler would."""

import numpy as np

from lamina.options.constraints import ConstraintOptions
from lamina.text.constraints import Constraints
from lamina.text.constraints.tokens import has
from text import vocabularies

BYTES = vocabularies.bpe()  # one token a byte
CONSTRAINTS = Constraints(BYTES)


def matcher(**options):
    return CONSTRAINTS.compile(ConstraintOptions(**options), [vocabularies.BOS])


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist()


def takes(matcher, tokens):
    for token in tokens:
        if not has(matcher.mask(), token):
            return False
        matcher.accept(token)
    return True


def accepts(text, **options):
    return takes(matcher(**options), [*BYTES.encode(text), vocabularies.EOS])


def draw(matcher, stops, seed, limit=200):
    """Tokens drawn evenly from each mask, up to a stop token."""
    rng, tokens = np.random.default_rng(seed), []
    while len(tokens) < limit and not (tokens and tokens[-1] in stops):
        tokens.append(int(rng.choice(allowed(matcher))))
        matcher.accept(tokens[-1])
    return tokens
