"""Measurements of models, from a config."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lamina.evals.results import Results
    from lamina.evals.runner import run

__all__ = ["Results", "run"]

# Each is imported on first use, as `lamina bench` and the lm-eval back end need neither.
_MODULES = {"Results": "results", "run": "runner"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'lamina.evals' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lamina.evals.{_MODULES[name]}"), name)
