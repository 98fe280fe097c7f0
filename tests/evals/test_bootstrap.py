import dataclasses

import numpy as np
import pytest
import scipy.stats

from lamina.evals.bootstrap import compare
from lamina.evals.tasks import Metric
from lamina.evals.tasks.metric import mean_of


def rows(seed=0, resamples=2000, **models):
    return list(compare({name: [metric] for name, metric in models.items()}, seed, resamples))


def test_the_interval_is_scipy_s_paired_one():
    random = np.random.default_rng(1)
    counts, old = random.integers(1, 200, 60), random.normal(3, 0.5, 60)
    new = old + random.normal(0.05, 0.02, 60)  # far closer to the old than either is to its mean

    def perplexity(losses, counts):
        return np.exp(np.sum(losses * counts, -1) / np.sum(counts, -1))

    a, b = (Metric("p", perplexity(x, counts), None, 60, "lower", x, counts, np.exp) for x in (old, new))
    [row] = rows(a=a, b=b, resamples=100_000)
    low, high = scipy.stats.bootstrap(
        (old, new, counts),
        lambda old, new, counts, axis: perplexity(new, counts) - perplexity(old, counts),
        paired=True,
        method="percentile",
        n_resamples=100_000,
        random_state=random,
    ).confidence_interval
    assert (row["model"], row["baseline"], row["difference"], row["n"]) == ("b", "a", b.value - a.value, 60)
    assert [row["low"], row["high"]] == pytest.approx([low, high], abs=0.02 * (high - low))


def test_it_depends_on_the_seed_and_on_no_other_model():
    a, b, c = (mean_of("m", row) for row in np.random.default_rng(0).random((3, 50)))
    assert rows(a=a, b=b) == rows(a=a, b=b, c=c)[:1] != rows(a=a, b=b, seed=1)
    assert [rows(a=a, b=dataclasses.replace(a))[0][end] for end in ("low", "high")] == [0, 0]


def test_samples_that_are_not_pairs_get_no_interval():
    a = mean_of("m", [0, 1, 1])
    for b in mean_of("m", [1, 1]), dataclasses.replace(a, pairing="another tokenizer"):
        [row] = rows(a=a, b=b)
        assert (row["difference"], row["low"], row["high"]) == (b.value - a.value, None, None)
    assert rows(a=mean_of("m", [0]), b=mean_of("m", [1])) == []


def test_many_models_are_compared_with_the_first():
    models = {f"m{index}": mean_of("m", [0, index]) for index in range(9)}
    assert [row["baseline"] for row in rows(resamples=100, **models)] == ["m0"] * 8
