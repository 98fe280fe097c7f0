"""Run GGUF language models in JAX."""

from lamina.errors import ContextError, LaminaError
from lamina.runtime import forks as _forks

# Lazy, so that the tokenizer and the command's help need not wait for JAX.
lazy from lamina import evals, functional, research, server
lazy from lamina.batch import Batch
lazy from lamina.llm import LLM, load
lazy from lamina.loading.convert import convert
lazy from lamina.options import ChatOptions, EmbedOptions, GenerateOptions, LoadOptions, RerankOptions
lazy from lamina.results import Completion, Piece, Ranked, Score
lazy from lamina.runtime.speculation.drafter import Draft, Drafter
lazy from lamina.runtime.speculation.ngrams import NgramDrafter
lazy from lamina.runtime.speculation.suffixes import SuffixDrafter
lazy from lamina.text import Tokenizer
lazy from lamina.tool_call import ToolCall

__all__ = [
    "LLM",
    "Batch",
    "ChatOptions",
    "Completion",
    "ContextError",
    "Draft",
    "Drafter",
    "EmbedOptions",
    "GenerateOptions",
    "LaminaError",
    "LoadOptions",
    "NgramDrafter",
    "Piece",
    "Ranked",
    "RerankOptions",
    "Score",
    "SuffixDrafter",
    "Tokenizer",
    "ToolCall",
    "convert",
    "evals",
    "functional",
    "load",
    "research",
    "server",
]

_forks.watch_forks()
