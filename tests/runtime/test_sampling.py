import jax
import numpy as np
import pytest

from lamina.functional import Sampling, request_key, sample
from lamina_ops import Backend

DRAWS = 8192
LOGITS = np.random.default_rng(0).normal(0, 1.5, 37).astype(np.float32)


@pytest.fixture(params=[None, "xla"])
def draw(request):
    """Many draws from one row of logits."""

    def draw(logits, temperature=1.0, top_k=0, top_p=1.0, key=None, draws=0):
        settings = (np.float32(temperature), np.int32(top_k), np.float32(top_p), np.int32(draws))
        sampling = Sampling(*(np.broadcast_to(x, DRAWS) for x in settings))
        keys = jax.random.key_data(jax.random.split(jax.random.key(0), DRAWS)) if key is None else key
        rows = np.tile(logits, (DRAWS, 1))
        return map(np.asarray, sample(rows, sampling, keys, Backend.choose(request.param))[:2])

    return draw


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0):
    order = np.argsort(-logits)[: top_k or None]
    shares = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    shares /= shares.sum()
    kept = np.cumsum(shares) - shares < top_p
    result = np.zeros(len(logits))
    result[order[kept]] = shares[kept] / shares[kept].sum()
    return result


def assert_drawn_from(tokens, shares):
    counts, wanted = np.bincount(tokens, minlength=len(shares)), len(tokens) * shares
    assert not counts[shares == 0].any()
    assert (np.abs(counts - wanted) <= 4.5 * np.sqrt(wanted * (1 - shares)) + 1).all()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.4},
        {"temperature": 1e6},
        {"temperature": 1e-20},
        {"top_k": 1},
        {"top_k": 5},
        {"top_k": 36, "temperature": 10},
        {"top_k": 2**31 - 1},
        {"top_p": 0.7},
        {"top_p": 1e-40},
        {"top_p": 0.8, "temperature": 3},
        {"top_k": 10, "top_p": 0.6, "temperature": 2},
    ],
    ids=str,
)
def test_distribution(draw, settings):
    tokens, logprobs = draw(LOGITS, **settings)
    assert_drawn_from(tokens, distribution(LOGITS, **settings))
    np.testing.assert_allclose(logprobs, np.log(distribution(LOGITS))[tokens], atol=1e-5)


def test_one_sequences_draws_are_independent(draw):
    tokens, _ = draw(LOGITS, key=np.tile(request_key(0, [1]), (DRAWS, 1)), draws=np.arange(DRAWS))
    assert_drawn_from(tokens, distribution(LOGITS))
    assert_drawn_from(tokens[1:][tokens[:-1] == LOGITS.argmax()], distribution(LOGITS))


def test_a_single_key_is_split_among_rows(draw):
    assert_drawn_from(next(draw(LOGITS, key=jax.random.key(3))), distribution(LOGITS))


def test_masked_tokens_are_never_drawn(draw):
    logits = np.where(np.arange(37) % 3 == 0, -np.inf, LOGITS)
    assert_drawn_from(next(draw(logits, top_k=30)), distribution(logits))


def test_ties(draw):
    logits = np.float32([0] * 34 + [1] * 3)
    assert set(next(draw(logits, temperature=0))) == {34}
    assert set(next(draw(logits, top_k=2))) == {34, 35, 36}


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_logit_shows_in_the_logprob(draw, temperature, value):
    tokens, logprobs = draw(np.where(np.arange(37) == 20, np.float32(value), LOGITS), temperature, 5, 0.9)
    assert not np.isfinite(logprobs).any()
    assert ((tokens >= 0) & (tokens < 37)).all()


def test_keys_differ_by_seed_prompt_and_sample():
    arguments = [(0, [1]), (1, [1]), (2**64 - 1, [1]), (0, [2]), (0, [1, 0]), (0, [1], 1)]
    assert len({request_key(*each).tobytes() for each in arguments}) == len(arguments)
