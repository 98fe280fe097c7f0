"""Sampling: a pure function on the device, and each request's settings and state on the host."""

from lamina.options.sampling import defaults_from
from lamina.runtime.sampling.draw import NO_TOKEN, Details, Sampling, request_key, sample
from lamina.runtime.sampling.sampler import (
    ROW_SIZE,
    Sampler,
    Turn,
    full_sampling,
    plain_sampling,
    sampling_for,
)

__all__ = [
    "NO_TOKEN",
    "ROW_SIZE",
    "Details",
    "Sampler",
    "Sampling",
    "Turn",
    "defaults_from",
    "full_sampling",
    "plain_sampling",
    "request_key",
    "sample",
    "sampling_for",
]
