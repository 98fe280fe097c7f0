"""The object that users hold."""

import dataclasses
import os
import weakref
from collections.abc import Generator, Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np

from lamina.errors import LaminaError
from lamina.models.decoder import Decoder
from lamina.options import GenerateOptions, parse
from lamina.results import Completion, Piece
from lamina.runtime.completions import pieces, submitted, wait_for
from lamina.runtime.engine import Engine
from lamina.runtime.request import Request
from lamina.runtime.setup import Setup
from lamina.text import Message, Tokenizer

Prompt = str | Sequence[int] | np.ndarray


def load(source: str | os.PathLike[str], **options: Any) -> "LLM":
    """Load a GGUF file, `org/repo:Q4_K_M`, or a safetensors folder or repo. See `LoadOptions`."""
    with jax.set_mesh(None):  # a mesh that the caller has set is not this model's
        return LLM(Setup.open(source, options))


class LLM:
    """A loaded model. Any thread may call it. To generate, give `GenerateOptions` as keywords."""

    def __init__(self, setup: Setup) -> None:
        self.name, self.budget = setup.blueprint.checkpoint.name, setup.budget
        self.tokenizer = Tokenizer(setup.blueprint.checkpoint.metadata, self.name)
        self.context, self.backend = setup.budget.context, setup.outline.backend
        self.implementations = setup.outline.implementations()  # also checks Pallas kernels on the device
        self._engine = Engine(setup.load_weights(), setup.budget, self.name)
        self._close = weakref.finalize(self, self._engine.close)

    @property
    def model(self) -> Decoder:
        """The weights, for `lamina.functional`."""
        return self._engine.weights

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Continue a text, or a list of ids."""
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Completion]:
        """Continue many prompts at once. Each result is the one that the prompt would get alone."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise LaminaError("generate_batch takes a list of prompts; for one prompt, use generate")
        settings = parse(GenerateOptions, options)
        requests = [self._request(prompt, settings) for prompt in prompts]
        with submitted(self._engine, requests):
            return [wait_for(request, self.tokenizer) for request in requests]

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Piece, None, None]:
        """A piece for each token, then one with the `completion`. Closing the generator cancels the rest."""
        return self._stream(self._request(prompt, parse(GenerateOptions, options), streams=True))

    def chat(self, messages: Sequence[Message], **options: Any) -> Completion:
        """The assistant's next turn, by the model's chat template."""
        return self.generate(self.tokenizer.apply_chat(messages), **options)

    def logits(self, token_ids: Prompt) -> np.ndarray:
        """float32[tokens, vocabulary]. Row `i` predicts the token after `token_ids[i]`."""
        request = self._request(token_ids, GenerateOptions(temperature=0))
        request.logits = np.empty((len(request.tokens), len(self.tokenizer)), np.float32)
        with submitted(self._engine, [request]):
            request.next_token()
        return request.logits

    def close(self) -> None:
        """Free the weights and the cache. Dropping the last reference does so too."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LLM {self.name}: context={self.context}, {self.backend}>"

    def _stream(self, request: Request) -> Generator[Piece, None, None]:
        with submitted(self._engine, [request]):
            yield from pieces(request, self.tokenizer)

    def _request(self, prompt: Prompt, settings: GenerateOptions, streams: bool = False) -> Request:
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else self.tokenizer.check_ids(prompt)
        if not ids:
            raise LaminaError("the prompt is empty, and the model has no token to start from")
        if len(ids) > self.context:
            raise LaminaError(
                f"{self.name}: the prompt has {len(ids)} tokens, but the context holds {self.context}; "
                "shorten it, or load the model with a larger context"
            )
        if settings.seed is None:
            settings = dataclasses.replace(settings, seed=self._engine.seeds.getrandbits(32))
        return Request(ids, settings, self.context, self.tokenizer.stop_reasons, streams)
