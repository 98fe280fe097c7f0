"""Tools and reasoning in a chat."""

from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolOptions:
    tools: Any = None
    """What the model may call: a list of OpenAI's dicts, functions and pydantic classes, or its JSON text."""
    tool_choice: Any = "auto"
    """`auto`, `none`, `required`, or the name of the one tool that must be called."""
    parallel_tool_calls: bool = True
    """Allow several calls in one reply, where the model's format does."""
    reasoning: bool | None = None
    """Switch reasoning on or off. Default: as the chat template has it."""
    reasoning_budget: Annotated[int, Field(ge=0)] | None = None
    """End the reasoning after this many tokens, so that the answer begins."""
