"""Tools and reasoning in a chat."""

from pydantic.dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolOptions:
    pass
