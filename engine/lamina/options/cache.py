"""How keys and values are stored."""

from pydantic.dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    pass
