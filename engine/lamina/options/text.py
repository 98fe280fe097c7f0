"""Where the tokenizer and the chat template come from."""

import os
from typing import Annotated, Any

import pydantic
from pydantic.dataclasses import dataclass


def _spelled(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_TextOrPath = Annotated[str, pydantic.Field(min_length=1), pydantic.BeforeValidator(_spelled)]


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    tokenizer: _TextOrPath | None = None
    """A tokenizer.json, a tokenizer.model or their folder, to use in place of the model's own tokenizer."""
    pre_tokenizer: str | None = None
    """How a BPE vocabulary cuts words, such as llama-bpe or qwen2, for an old file that does not say."""
    chat_template: _TextOrPath | None = None
    """Jinja text, a file of it, or a name: chatml, llama2, rwkv-world, qa, or one of the model's own."""
