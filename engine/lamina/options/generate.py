"""The options of one request."""

from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from lamina.options.constraints import ConstraintOptions
from lamina.options.sampling import SamplingOptions


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(ConstraintOptions, SamplingOptions):
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    """The most tokens to generate. Default: until the model stops or the context is full."""
    ignore_eos: bool = False
    """Go on past tokens that would end the output."""
    logprobs: bool = False
    """Return each token's log-probability under the model, before temperature, top-k and top-p."""
