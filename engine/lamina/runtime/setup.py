"""From a source and options to a model, in two parts: the checks, which are quick, then the weights."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any

from lamina.errors import LaminaError
from lamina.loading import Checkpoint, open_checkpoint
from lamina.models.blueprint import Blueprint
from lamina.models.decoder import Decoder
from lamina.models.families import outline
from lamina.options import LoadOptions, parse
from lamina.runtime.budget import Budget
from lamina.runtime.forks import refuse_forked_child
from lamina_ops import Backend
from lamina_ops.backend import default_device


@dataclasses.dataclass(frozen=True)
class Setup:
    blueprint: Blueprint
    outline: Decoder
    budget: Budget

    @classmethod
    def open(cls, source: str | os.PathLike[str], options: Mapping[str, Any]) -> "Setup":
        settings = parse(LoadOptions, options)
        return cls.plan(
            open_checkpoint(source, quantize=settings.quantize, overrides=settings.overrides), settings
        )

    @classmethod
    def plan(cls, checkpoint: Checkpoint, options: LoadOptions) -> "Setup":
        """Check that Lamina can run the file, and size the cache. No weight is read."""
        refuse_forked_child()
        try:
            backend = Backend.choose(options.implementation, options.precision, options.threads)
        except ValueError as error:
            raise LaminaError(str(error)) from None
        blueprint = Blueprint(checkpoint, backend)
        model = outline(blueprint)
        return cls(blueprint, model, Budget.plan(model, options, blueprint))

    def load_weights(self) -> Decoder:
        budget = self.budget
        needed = budget.weight_bytes + budget.cache_bytes
        if needed > (memory := _memory()):
            raise self.blueprint.error(
                f"the weights and a cache for a context of {budget.context} tokens need {needed} bytes, "
                f"but the machine has {memory}"
            )
        return self.blueprint.fill(self.outline, self.outline.backend.threads)


def _memory() -> float:
    if default_device().platform != "cpu" or not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
