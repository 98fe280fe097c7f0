"""Run GGUF language models in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from lamina.errors import LaminaError
from lamina.runtime import forks as _forks

if TYPE_CHECKING:
    from lamina.llm import LLM, load
    from lamina.options import GenerateOptions, LoadOptions
    from lamina.results import Completion, Piece
    from lamina.text import Tokenizer

__all__ = ["LLM", "Completion", "GenerateOptions", "LaminaError", "LoadOptions", "Piece", "Tokenizer", "load"]

# Each is imported on first use, so that the tokenizer and the command's help need not wait for JAX.
_MODULES = {
    "LLM": "llm",
    "load": "llm",
    "GenerateOptions": "options",
    "LoadOptions": "options",
    "Completion": "results",
    "Piece": "results",
    "Tokenizer": "text",
}

_forks.watch_forks()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'lamina' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lamina.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
