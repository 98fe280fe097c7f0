"""What `sample` draws."""

import dataclasses

import jax
import numpy as np
import pytest

import lamina
from lamina.options.sampling import SamplingOptions
from lamina.runtime.sampling import (
    NO_TOKEN,
    Sampler,
    Sampling,
    Turn,
    full_sampling,
    plain_sampling,
    request_key,
    sample,
)
from lamina_ops import Backend
from sampler_definitions import distribution

DRAWS, WIDTH, STOP = 4096, 45, 7  # an id is a byte, so 10, 34 and 42 are DRY's breakers
LOGITS = np.random.default_rng(0).normal(0, 1.5, WIDTH).astype(np.float32)
LOGITS[[1, 3, 6, STOP, 10]] = 2.5, -0.25, 2.25, 2.0, 1.75
HISTORY = {
    "prompt": [3, -(2**62), STOP, 4, 5, 2, 1, 5, 2, 10, 10, 4, 5, 2, 6],
    "output": [6, 3, 6, 10, 4, 5, 2],
}
ALLOWED = np.arange(WIDTH) % 3 != 1

PLAIN = [
    {},
    {"temperature": 0},
    {"temperature": 0.4},
    {"temperature": 1e6},
    {"temperature": 1e-20},
    {"top_k": 1},
    {"top_k": 5},
    {"top_k": WIDTH - 1, "temperature": 10},
    {"top_k": 2**31 - 1},
    {"top_p": 0.7},
    {"top_p": 1e-40},
    {"top_p": 0.8, "temperature": 3},
    {"min_p": 0.2},
    {"min_p": 1},
    {"top_k": 20, "top_p": 0.8, "min_p": 0.55, "temperature": 2},
]
FULL = [
    {"typical_p": 0.3},
    {"typical_p": 0.6, "top_k": 20, "temperature": 0.7},
    {"top_n_sigma": 1.2, "temperature": 3},
    {"top_n_sigma": 1, "allowed": ALLOWED},
    {"dynatemp_range": 0.9},
    {"dynatemp_range": 2, "dynatemp_exponent": 9, "temperature": 0.5, "allowed": ALLOWED},
    {"xtc_probability": 1, "xtc_threshold": 0.05},
    {"xtc_probability": 0.4, "xtc_threshold": 0.08, "min_p": 0.1},
    {"xtc_probability": 1, "xtc_threshold": 0.6},
    {"mirostat_tau": 2.5},
    {"mirostat_tau": 3, "mirostat_eta": 0.3, "surprises": [5.0, 6.5, 2.0]},
    {"mirostat_tau": 0.1},
    {"repetition_penalty": 3},
    {"repetition_penalty": 0.5, "repetition_last_n": 6},
    {"repetition_penalty": 3, "temperature": 0},
    {"presence_penalty": 1.5},
    {"frequency_penalty": -0.7},
    {"dry_multiplier": 0.8},
    {"dry_multiplier": 0.5, "dry_base": 2, "dry_allowed_length": 1, "dry_sequence_breakers": []},
    {"dry_multiplier": 2, "dry_last_n": 11},
    {"logit_bias": {0: 3, 1: -np.inf, 6: -1e300, WIDTH - 1: 2}},
    {"logit_bias": {3: 4}, "repetition_penalty": 2, "frequency_penalty": 0.5, "dry_multiplier": 1},
    {"allowed": ALLOWED},
    {"allowed": ALLOWED, "temperature": 0, "logit_bias": {1: 100}},
    {"allowed": ALLOWED, "top_k": 4, "top_p": 0.9, "top_logprobs": 3},
]


@pytest.fixture(scope="module")
def tokenizer(path):
    return lamina.Tokenizer.load(path, overrides={"tokenizer.ggml.eos_token_id": STOP})


@pytest.fixture(params=[None, "xla"])
def backend(request):
    return Backend.choose(request.param)


@pytest.fixture
def turn(tokenizer):
    def turn(
        prompt=HISTORY["prompt"], output=HISTORY["output"], allowed=None, surprises=(), target=-1, **options
    ):
        mask = allowed
        if allowed is not None:
            mask = np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view("<u4")
        sampler = Sampler(SamplingOptions(**options), prompt, tokenizer)
        return Turn(sampler, [*prompt, *output], len(output), surprises, mask, target)

    return turn


def settings_of(turns, size, width, is_plain=False):
    sampling, keys = full_sampling(turns, size, width, 32)
    return dataclasses.replace(sampling, full=None) if is_plain else sampling, keys


@pytest.fixture
def draw(backend, turn):
    """One request's many draws from one row of logits, in the tier that the engine would choose."""

    def draw(logits, **settings):
        one = turn(**settings)
        single = settings_of([one], 1, WIDTH, one.sampler.is_plain and one.mask is None)
        rows, (sampling, keys) = jax.tree.map(lambda x: np.repeat(x, DRAWS, axis=0), (logits[None], single))
        sampling = dataclasses.replace(sampling, draws=np.arange(DRAWS, dtype=np.int32))
        return jax.tree.map(np.asarray, sample(rows, sampling, keys, backend))

    return draw


def assert_drawn_from(tokens, shares):
    counts, wanted = np.bincount(tokens, minlength=len(shares)), len(tokens) * shares
    assert not counts[shares == 0].any()
    assert (np.abs(counts - wanted) <= 4.5 * np.sqrt(wanted * np.abs(1 - shares)) + 1).all()


def name(settings):
    return ",".join(key if key == "allowed" else f"{key}={value}" for key, value in settings.items())


@pytest.mark.parametrize("settings", PLAIN + FULL, ids=name)
def test_distribution(draw, tokenizer, settings):
    tokens, logprobs, details = draw(LOGITS, **settings)
    expected = distribution(LOGITS, tokenizer, **HISTORY, **settings)
    assert_drawn_from(tokens, expected)
    np.testing.assert_allclose(logprobs, np.log(distribution(LOGITS))[tokens], atol=1e-5)
    assert (details is None) == (name(settings) in map(name, PLAIN))
    if "mirostat_tau" in settings:
        np.testing.assert_allclose(details.surprises, -np.log2(expected[tokens]), atol=1e-5)


def test_one_sequences_draws_are_independent(draw):
    tokens, *_ = draw(LOGITS)
    assert_drawn_from(tokens[1:][tokens[:-1] == LOGITS.argmax()], distribution(LOGITS))


def test_a_single_key_is_split_among_rows():
    tokens, *_ = sample(np.tile(LOGITS, (DRAWS, 1)), Sampling(1.0), jax.random.key(3), Backend.choose())
    assert_drawn_from(tokens, distribution(LOGITS))


def test_logits_of_minus_infinity_are_never_drawn(draw):
    logits = np.where(ALLOWED, LOGITS, -np.inf)
    assert_drawn_from(draw(logits, top_k=40)[0], distribution(logits))


def test_ties(draw):
    logits = np.float32([0] * 42 + [1] * 3)
    assert set(draw(logits, temperature=0)[0]) == {42}
    assert set(draw(logits, top_k=2)[0]) == {42, 43, 44}
    tokens, _, details = draw(logits, temperature=0, top_logprobs=5)
    assert set(tokens) == {42} and list(details.top_tokens[0, :6]) == [42, 43, 44, 0, 1, NO_TOKEN]


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"top_k": 5, "top_p": 0.9}, {"typical_p": 0.5}], ids=name
)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_logit_shows_in_the_logprob(draw, settings, value):
    tokens, logprobs, _ = draw(np.where(np.arange(WIDTH) == 20, np.float32(value), LOGITS), **settings)
    assert np.isnan(logprobs).all()
    assert ((tokens >= 0) & (tokens < WIDTH)).all()


@pytest.mark.parametrize("temperature", [0, 1])
def test_when_one_token_or_none_is_allowed(draw, temperature):
    settings = {"allowed": np.arange(WIDTH) == 6, "temperature": temperature, "dry_multiplier": 1e6}
    settings |= {
        "top_k": 3,
        "top_p": 0.5,
        "min_p": 0.1,
        "typical_p": 0.5,
        "top_n_sigma": 1,
        "mirostat_tau": 1,
    }
    settings |= {"dynatemp_range": 1, "xtc_probability": 0.5, "dry_base": 1e6}
    assert set(draw(LOGITS, **settings)[0]) == {6}
    tokens, logprobs, _ = draw(LOGITS, **settings, logit_bias={6: -np.inf})
    assert set(tokens) == {NO_TOKEN} and set(logprobs) == {-np.inf}


def test_a_scoring_row_has_the_models_own_top_logprobs(draw):
    logits = np.where(ALLOWED, LOGITS, -np.inf)
    tokens, logprobs, details = draw(logits, target=5, top_logprobs=64, logit_bias={2: 50})
    order, count = np.argsort(-logits), ALLOWED.sum()
    expected = np.log(distribution(logits)[order[:count]])
    assert set(tokens) == {logits.argmax()}
    assert list(details.top_tokens[0]) == [*order[:count], *[NO_TOKEN] * (64 - count)]
    np.testing.assert_allclose(details.top_logprobs[0], [*expected, *[-np.inf] * (64 - count)], atol=1e-5)
    assert set(logprobs) == {details.top_logprobs[0, list(order).index(5)]}
    assert set(draw(logits, target=5)[0]) == {logits.argmax()}


@pytest.mark.parametrize("implementation", [None, pytest.param("xla", marks=pytest.mark.slow)])
def test_a_row_has_the_same_bits_in_any_batch_and_tier(turn, implementation):
    backend, width, cases = (
        Backend.choose(implementation),
        3001,
        [*PLAIN, *FULL, {"target": 9, "top_logprobs": 7}],
    )
    logits = np.random.default_rng(1).normal(0, 3, (64, width)).astype(np.float32)
    cases = [case | ({"allowed": np.resize(ALLOWED, width)} if "allowed" in case else {}) for case in cases]
    turns = [turn(**case, seed=seed) for seed, case in enumerate(cases)]
    together = jax.tree.leaves(sample(logits, *settings_of(turns, 64, width), backend, len(turns)))
    assert not together[0][len(turns) :].any()
    for row, one in enumerate(turns):
        for is_plain in {False, row < len(PLAIN)}:
            alone = sample(logits[row : row + 1], *settings_of([one], 1, width, is_plain), backend)
            for found, expected in zip(jax.tree.leaves(alone), together, strict=False):
                assert np.asarray(found).tobytes() == np.asarray(expected)[row].tobytes(), cases[row]


def test_settings_are_data(turn):
    def kind(turns):
        return jax.tree.flatten(
            jax.tree.map(lambda x: (x.shape, x.itemsize), full_sampling(turns, 2, WIDTH, 32))
        )

    assert all(kind([turn(**case)]) == kind([]) for case in PLAIN + FULL)
    assert {leaf.itemsize for leaf in jax.tree.leaves(full_sampling([], 2, WIDTH, 32))} == {4}


def test_plain_settings_can_be_unpacked_under_jit(turn):
    rows = np.array([turn(**case).sampler.row for case in PLAIN])
    counts = np.arange(len(rows), dtype=np.int32)
    traced, direct = (
        jax.tree.leaves(f(rows, counts, counts)) for f in (jax.jit(plain_sampling), plain_sampling)
    )
    for found, expected in zip(traced, direct, strict=True):
        assert np.asarray(found).tobytes() == expected.tobytes()
    assert not turn(temperature=0, top_k=5).sampler.row.any()


def test_keys_differ_by_seed_prompt_and_sample():
    arguments = [(0, [1]), (1, [1]), (2**64 - 1, [1]), (0, [2]), (0, [1, 0]), (0, [1], 1)]
    arguments += [(0, [-(2**63)]), (0, [-(2**62)])]
    assert len({request_key(*each).tobytes() for each in arguments}) == len(arguments)
