"""The model arguments of Lamina in lm-evaluation-harness. Its own have the names that `hf` gives them."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass

from lamina.options.load import LoadOptions


@dataclass(frozen=True, kw_only=True)
class HarnessOptions(LoadOptions):
    max_length: Annotated[int, Field(ge=1, lt=1 << 24)] | None = None
    """The most tokens that the model reads at once. Default: `context`."""
    max_gen_toks: Annotated[int, Field(ge=1)] = 256
    """The most tokens to generate, for a task that does not say."""
    add_bos_token: bool | None = None
    """Begin each text with BOS. Default: as the model's file says."""
    prefix_token_id: Annotated[int, Field(ge=0)] | None = None
    """What comes before a text that has no context. Default: BOS, or else EOS."""
    chat_template_args: dict[str, Any] | None = None
    """Variables for the chat template."""
    think_end_token: str | None = None
    """Generated text up to this is reasoning, and is dropped."""
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 1234
    """For tasks that sample."""

    @staticmethod
    def for_loading(given: Mapping[str, Any]) -> dict[str, Any]:
        names = {field.name for field in dataclasses.fields(LoadOptions)}
        return {name: value for name, value in given.items() if name in names}
