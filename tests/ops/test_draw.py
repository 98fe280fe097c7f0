"""The sampling ops on wide rows, on every back end, against a sort."""

import jax
import numpy as np
import pytest

import lamina_ops as ops
from lamina_ops.sampling.settings import Amounts, Basics, Extras, ExtraSettings

FASTEST, *OTHERS = ops.implementations()
pytestmark = pytest.mark.parametrize(
    "backend",
    [
        ops.Backend.choose(FASTEST),
        *(pytest.param(ops.Backend.choose(n), marks=pytest.mark.slow) for n in OTHERS),
    ],
    ids=str,
)
ROWS, WIDTH = 48, 5003


def rows_of_logits():
    logits = np.random.default_rng(0).normal(0, 3, (ROWS, WIDTH)).astype(np.float32)
    logits[0::6] = logits[0::6].round()
    logits[1::6, :4000] = -np.inf
    logits[2::6, ::7] = -np.logspace(1, 38, len(logits[0, ::7]))
    logits[3::6] *= 1e-3
    return logits


def test_the_token_is_where_the_cumulative_distribution_meets_the_uniform(backend):
    logits, random = rows_of_logits(), np.random.default_rng(1)
    top_k, top_p = random.choice([0, 1, 40, 2000, 10**6], ROWS), random.choice([0.3, 0.9, 1], ROWS)
    uniforms = np.float32([0, 1 - 2**-24, *random.random(ROWS - 2)])
    tokens, _ = ops.draw_tokens(logits, Basics(1.5, top_k, top_p, 0, uniforms, 0), None, backend)
    for row, token, k, p, uniform in zip(logits, np.asarray(tokens), top_k, top_p, uniforms, strict=True):
        ranked = np.sort(row)[::-1].astype(float)
        ranked = ranked[ranked >= ranked[: k or None][-1]]
        held = np.exp(ranked / 1.5).cumsum()
        floor = ranked[np.searchsorted(held, p * held[-1])]
        weights = np.where(row >= floor, np.exp(row.astype(float) / 1.5), 0)
        after = weights.cumsum()[token] / weights.sum()
        assert weights[token] > 0
        assert after - weights[token] / weights.sum() - 1e-6 <= 1 - float(uniform) <= after + 1e-6


def test_top_tokens(backend):
    logits, counts = rows_of_logits(), np.arange(ROWS) % 11 - 1
    expected = np.where(np.arange(8) < counts[:, None], np.argsort(-logits, kind="stable")[:, :8], -1)
    np.testing.assert_array_equal(ops.top_tokens(logits, counts, 8, backend), expected)


def test_any_bits_give_an_allowed_token_or_none(backend):
    """Users fill these arrays themselves, and a kernel must neither hang on them nor leave its memory."""
    random = np.random.default_rng(2)

    def noise(*shape):
        odd = np.float32([0, 1, -1, 0.5, 1.2e-38, -2e-38, 3e38, np.inf, -np.inf, np.nan])
        return np.where(
            random.random(shape) < 0.5, random.choice(odd, shape), random.random(shape, np.float32)
        )

    amounts = Amounts(
        random.integers(-1, 2**31, (400, 8)) >> random.integers(32, size=(400, 8)), noise(400, 8)
    )
    mask = np.full((400, 3), 0x55555555, np.uint32)
    extras = Extras(noise(400, len(ExtraSettings._fields)), mask, amounts, amounts)
    tokens, _ = ops.draw_tokens(noise(400, 70), Basics(*noise(6, 400)), extras, backend)
    assert set(tokens.tolist()) <= {-1, *range(0, 70, 2)}


def test_vmap(backend):
    def draw(logits):
        return ops.draw_tokens(logits, Basics(1, 5, 1, 0, 0.5, 0), None, backend)[0]

    logits = rows_of_logits()[:4, -100:]
    np.testing.assert_array_equal(jax.vmap(draw)(logits.reshape(2, 2, -1)).ravel(), draw(logits))
