"""The pure layer under `LLM`, to jit, vmap, differentiate and shard."""

import os
from typing import Any

import jax

from lamina.errors import LaminaError
from lamina.models.decoder import Cache, Decoder
from lamina.models.overlay import Overlay
from lamina.runtime.batch import MicroBatch, Run
from lamina.runtime.sampling import Sampling, request_key, sample, sampling_for
from lamina.runtime.setup import Setup
from lamina.runtime.step import Outputs, forward, step

__all__ = [
    "Cache",
    "Decoder",
    "MicroBatch",
    "Outputs",
    "Overlay",
    "Run",
    "Sampling",
    "forward",
    "load_model",
    "request_key",
    "sample",
    "sampling_for",
    "step",
]


def load_model(source: str | os.PathLike[str], **options: Any) -> Decoder:
    """The weights alone, with no tokenizer, cache or scheduler. It takes the arguments of `lamina.load`."""
    with jax.set_mesh(None):
        setup = Setup.open(source, options)
        if setup.adapters:
            raise LaminaError("load_model takes no adapters; give them to the model, as in model(ids, lora=)")
        return setup.load_weights()
