"""The registry of families, by GGUF's name for the architecture."""

from lamina.models import llama
from lamina.models.blueprint import Blueprint
from lamina.models.decoder import Decoder

FAMILIES = {"llama": llama.build}


def outline(blueprint: Blueprint) -> Decoder:
    """The model, checked against the file, with stand-ins for its weights."""
    if blueprint.architecture not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise blueprint.error(f"unknown architecture {blueprint.architecture!r}; Lamina runs {known}")
    model = FAMILIES[blueprint.architecture](blueprint)
    blueprint.check_all_claimed()
    return model
