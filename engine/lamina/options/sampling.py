"""How a token is drawn."""

from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    temperature: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    """Divides the logits. 0 always takes the likeliest token."""
    top_k: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Keep the k likeliest tokens. 0 keeps all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Then keep the fewest likeliest tokens that hold this share of the probability."""
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    """The same seed and prompt give the same output. Default: a new seed, which the result records."""
    sample_index: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Which of a prompt's independent samples to draw under the seed."""
    top_logprobs: Annotated[int, Field(ge=0, le=64)] = 0
    """Beside each log-probability that is returned, return those of this many of the likeliest tokens."""
