"""What the output must look like."""

from pydantic.dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ConstraintOptions:
    pass
