"""Where the tokenizer and the chat template come from."""

from pydantic.dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    pass
