"""LoRA adapters by number, as llama.cpp's clients choose them."""

from typing import Any

from lamina.server.call import Body
from lamina.server.faults import Fault
lazy from lamina.llm import LLM
lazy from lamina.models.adapters import LoRA


class LoraScale(Body):
    id: int
    scale: float


def lora_names(llm: LLM) -> list[str]:
    return [name for name, adapter in llm.adapters.items() if isinstance(adapter, LoRA)]


def chosen_lora(llm: LLM, given: Any) -> Any:
    """The `lora` option for a list of ids and scales. Its other forms pass as they are."""
    if not isinstance(given, list) or not all(isinstance(one, LoraScale) for one in given):
        return given
    names = lora_names(llm) if given else []
    if unknown := [one.id for one in given if not 0 <= one.id < len(names)]:
        raise Fault.at("lora", f"no adapter has the id {unknown[0]}; see /lora-adapters")
    return tuple(f"{names[one.id]}:{one.scale}" for one in given)
