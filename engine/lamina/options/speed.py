"""What `lamina bench` times."""

import pydantic
from pydantic.dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SpeedOptions:
    prompt_tokens: tuple[pydantic.NonNegativeInt, ...] = (512,)
    """Prompt lengths to time prefill on. 0 leaves prefill out."""
    output_tokens: tuple[pydantic.NonNegativeInt, ...] = (128,)
    """Output lengths to time decode on. 0 leaves decode out."""
    sequences: tuple[pydantic.PositiveInt, ...] = (1,)
    """How many sequences decode together."""
    depths: tuple[pydantic.NonNegativeInt, ...] = (0,)
    """How many tokens each sequence already has in the cache."""
    repeats: pydantic.PositiveInt = 3
    """Timed runs of each case, after one that compiles."""
