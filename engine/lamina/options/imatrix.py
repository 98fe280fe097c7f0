"""How an importance matrix is measured."""

import pydantic
from pydantic.dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ImatrixOptions:
    chunk_tokens: pydantic.PositiveInt = 512
    """The text is cut into chunks of this many tokens, and each is run on its own."""
    chunks: pydantic.PositiveInt | None = None
    """Use only the first so many chunks."""
    output_matrix: bool = False
    """Also measure the output matrix."""
    special: bool = False
    """Read the spellings of control tokens in the text as those tokens."""
