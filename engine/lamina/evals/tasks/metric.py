"""A figure, with what it takes to resample it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

Better = Literal["higher", "lower"] | None


def unchanged(mean: Any) -> Any:
    return mean


@dataclasses.dataclass(frozen=True, eq=False)
class Metric:
    """Where there are `values`, `value` is `finish(sum(values * weights) / sum(weights))`."""

    name: str
    value: float
    stderr: float | None
    n: int  # items, or tokens for text
    better: Better = None
    values: np.ndarray | None = None  # one for each sample; None for what is not a mean, such as a percentile
    weights: np.ndarray | None = None
    finish: Callable[[Any], Any] = unchanged  # takes arrays too
    pairing: str = ""  # two models' samples are pairs only if this is equal: tokenizers cut text differently


def standard_error(total: float, squares: float, n: int) -> float | None:
    """Of the mean of n values, from their sum and the sum of their squares."""
    return math.sqrt(max(squares / n - (total / n) ** 2, 0) / (n - 1)) if n > 1 else None


def mean_of(name: str, values: Sequence[float], better: Better = "higher") -> Metric:
    each, n = np.array(values, np.float64), len(values)
    stderr = standard_error(each.sum(), np.square(each).sum(), n)
    return Metric(name, float(each.mean()), stderr, n, better, each, np.ones(n))
