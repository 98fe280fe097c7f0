"""How keys and values are stored."""

import re
from typing import Annotated, NamedTuple

import pydantic
from pydantic import Field
from pydantic.dataclasses import dataclass
from pydantic_core import PydanticCustomError

CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0")
RULE = re.compile(r"(?:([0-9]{1,9})(?:-([0-9]{1,9}))?=)?([^=/]+)(?:/([^=/]+))?")


class CacheRule(NamedTuple):
    layers: range | None  # None for all
    keys: str
    values: str


def cache_rules(text: str) -> list[CacheRule]:
    """Rules are separated by commas. Each is `[FIRST[-LAST]=]KEYS[/VALUES]`."""
    rules: list[CacheRule] = []
    for rule in (part.strip() for part in text.split(",")):
        if not (found := RULE.fullmatch(rule)):
            raise _fault(f"{rule!r:.40} is not of the form q8_0, q8_0/q4_0 (keys/values) or 0-3=f16 (layers)")
        first, last, keys, values = found.groups()
        layers = range(int(first), int(last or first) + 1) if first else None
        for name in keys, values or keys:
            if name.lower() not in CACHE_TYPES:
                raise _fault(f"the type {name!r:.40} is not among {', '.join(CACHE_TYPES)}")
        if layers is not None and not layers:
            raise _fault(f"the layers {first}-{last} run backwards")
        if layers is None and rules:
            raise _fault("only the first rule may be for all layers; for keys and values, write KEYS/VALUES")
        rules.append(CacheRule(layers, keys.lower(), (values or keys).lower()))
    return rules


def _fault(message: str) -> PydanticCustomError:
    return PydanticCustomError("cache_rule", "{message}", {"message": message})


def _checked(text: str) -> str:
    cache_rules(text)
    return text


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    kv_cache: Annotated[str, Field(max_length=1 << 14), pydantic.AfterValidator(_checked)] | None = None
    """The cache's type: f32, f16, bf16, q8_0 or q4_0. Keys and values may differ, as in q8_0/q4_0, and so may
    layers, as in q4_0,0-1=f16. Default: f16, or bf16 on a TPU, or f32 in exact precision."""
    kv_hadamard: bool = True
    """Rotate keys and values before they are quantized, which spreads their outliers."""
