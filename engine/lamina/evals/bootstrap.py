"""Intervals for the difference between two models, from resampling the samples that both were scored on."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lamina.evals.tasks import Metric

LEVEL = 0.95
MODELS_IN_ALL_PAIRS = 8  # more are each compared with the first alone
DRAWS_AT_ONCE = 1 << 20


def compare(metrics: Mapping[str, Sequence[Metric]], seed: int, resamples: int) -> Iterator[dict[str, Any]]:
    """One task's rows, from its metrics by model. Each is a model's value less an earlier model's."""
    by_name: dict[str, dict[str, Metric]] = collections.defaultdict(dict)
    by_count: dict[int, list[Metric]] = collections.defaultdict(list)
    for model, own in metrics.items() if len(metrics) > 1 else ():
        for metric in own:
            if metric.values is not None and len(metric.values) > 1:
                by_name[metric.name][model] = metric
                by_count[len(metric.values)].append(metric)
    drawn = {m: row for group in by_count.values() for m, row in _resampled(group, seed, resamples).items()}
    for name, models in by_name.items():
        pairs = itertools.combinations(models.items(), 2)
        count = None if len(models) <= MODELS_IN_ALL_PAIRS else len(models) - 1
        for (baseline, old), (model, new) in itertools.islice(pairs, count):
            low = high = n = None
            if (old.pairing, np.shape(old.values)) == (new.pairing, np.shape(new.values)):  # type: ignore[arg-type]
                with np.errstate(invalid="ignore"):
                    low, high = np.quantile(
                        drawn[new] - drawn[old], [(1 - LEVEL) / 2, (1 + LEVEL) / 2]
                    ).tolist()
                n = np.size(new.values)  # type: ignore[arg-type]
            pair = {"metric": name, "model": model, "baseline": baseline}
            yield pair | {"difference": new.value - old.value, "low": low, "high": high, "n": n}


def _resampled(metrics: list[Metric], seed: int, resamples: int) -> dict[Metric, np.ndarray]:
    """The draws depend on the seed and the count of samples alone, which is what pairs the models."""
    values = np.array([metric.values for metric in metrics], np.float64)
    weights = np.array([np.ones(values.shape[1]) if m.weights is None else m.weights for m in metrics])
    random, n, means = np.random.default_rng(seed), values.shape[1], []
    step = max(1, DRAWS_AT_ONCE // n)
    with np.errstate(all="ignore"):  # a perplexity may be infinite
        for start in range(0, resamples, step):
            draws = random.integers(n, size=(min(step, resamples - start), n))
            counts = np.array([np.bincount(row, minlength=n) for row in draws], np.float64)
            # Not one matrix product: its rounding would depend on what other metrics there are.
            means.append([counts @ (v * w) / (counts @ w) for v, w in zip(values, weights, strict=True)])
        return {metric: metric.finish(row) for metric, row in zip(metrics, np.hstack(means), strict=True)}
