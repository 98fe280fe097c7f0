"""Sampling: a pure function on the device, and each request's settings and state on the host."""

from lamina.runtime.sampling.draw import Details, Sampling, request_key, sample
from lamina.runtime.sampling.sampler import ROW_SIZE, Sampler, Turn, full_sampling, plain_sampling

__all__ = [
    "ROW_SIZE",
    "Details",
    "Sampler",
    "Sampling",
    "Turn",
    "full_sampling",
    "plain_sampling",
    "request_key",
    "sample",
]
