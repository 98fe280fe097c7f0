"""Finds an op's Pallas kernels, and trusts one on a device only once it has matched the reference there."""

import functools
import importlib
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from lamina_ops.backend import Backend

TOLERANCE = 0.02  # of a row's root mean square; bfloat16 operands stay under a third of it

Trial = Callable[..., list[tuple[jax.Array, jax.Array]]]


def kernels(op: str, backend: Backend) -> Any:
    """The module `gpu` or `tpu` of an op. They are imported late, as Pallas takes a second to import."""
    return importlib.import_module(f"lamina_ops.{op}.{'tpu' if backend.implementation == 'tpu' else 'gpu'}")


@functools.cache
def if_it_agrees(backend: Backend, op: str, trial: Trial, *case: Any) -> str:
    """The back end's implementation if each pair from `trial(backend, *case)` agrees, and otherwise "xla"."""

    def run() -> None:
        with jax.default_device(backend.device):
            for result, expected in trial(backend, *case):
                error, size = (np.sqrt(np.mean(np.square(x), axis=-1)) for x in (result - expected, expected))
                if not np.all(error <= TOLERANCE * size):
                    raise ArithmeticError(f"it differs from the reference by {np.max(error / size):.0%}")

    if backend.device is None:  # only lowering, for a device that is not here
        return backend.implementation
    with ThreadPoolExecutor(1) as outside_the_trace:
        if (fault := outside_the_trace.submit(run).exception()) is None:
            return backend.implementation
    cause = f"{type(fault).__name__}: {str(fault)[:300]}"
    message = (
        f"the {backend.implementation} {op} kernel for {case} failed its check, so plain XLA runs instead"
    )
    warnings.warn(f"{message} ({cause})", RuntimeWarning, stacklevel=2)
    return "xla"
