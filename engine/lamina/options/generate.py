"""The options of one request."""

import dataclasses
from typing import Annotated, Any

import pydantic
from pydantic import Field
from pydantic.dataclasses import dataclass

from lamina.options.adapters import AdapterOptions
from lamina.options.constraints import ConstraintOptions
from lamina.options.sampling import SamplingOptions
from lamina.options.tools import ToolOptions

Phrases = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...],
    Field(max_length=16384),
    pydantic.BeforeValidator(
        lambda given: [given] if isinstance(given, str) else [] if given is None else given
    ),
]


@dataclass(frozen=True, kw_only=True)
class OverflowOptions:
    context_shift: bool = False
    """When the context is full, drop the older half of what follows the kept tokens, and go on."""
    truncate_prompt: bool = False
    """Drop the middle of a prompt that fills the context, from after the kept tokens."""
    keep: Annotated[int, Field(ge=0)] | None = None
    """How many of the first tokens are never dropped. Default: the prompt, up to a quarter of the context."""
    self_extend: Annotated[int, Field(ge=1, le=1024)] = 1
    """Let this many distant tokens share one position, so that a context past the trained one works."""
    self_extend_window: Annotated[int, Field(ge=1, le=1 << 24)] = 512
    """Under self_extend, at least this many of the latest tokens keep positions of their own."""


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(AdapterOptions):
    cache_salt: Annotated[str, Field(max_length=1024)] = dataclasses.field(default="", compare=False)
    """Share cached prefixes only with requests that give the same text here. No result depends on this."""


@dataclass(frozen=True, kw_only=True)
class DrawOptions(ConstraintOptions, SamplingOptions):
    """All that decides which token follows from some logits."""


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(ScoreOptions, OverflowOptions, DrawOptions):
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    """The most tokens to generate. Default: until the model stops or the context is full."""
    n: Annotated[int, Field(ge=1, le=65536)] | None = None
    """Return a list of this many samples, which share the work on their prompt."""
    suffix: str | None = None
    """Fill in the middle: generate what comes between the prompt and this text."""
    stop: Phrases = ()
    """Strings that end the output, and are left out of it."""
    banned: Phrases = ()
    """Phrases that never appear. The output backs up to where one began, and takes another token."""
    ignore_eos: bool = False
    """Go on past tokens that would end the output."""
    logprobs: bool = False
    """Return each token's log-probability under the model, before any sampler."""
    prompt_logprobs: bool = False
    """Return those of the prompt's tokens."""
    draft: bool = dataclasses.field(default=True, compare=False)
    """Let the drafter work on this request, and learn from it. No result depends on this."""


@dataclass(frozen=True, kw_only=True)
class ChatOptions(ToolOptions, GenerateOptions):
    template_arguments: dict[str, Any] | None = None
    """Variables for the chat template, as in --template-arguments.date_string="1 May 2026"."""
