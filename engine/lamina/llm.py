"""The object that users hold."""

import asyncio
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np

from lamina.batch import Batch
from lamina.errors import LaminaError
from lamina.models.decoder import Decoder
from lamina.results import Activity, Completion, Piece, Ranked, Score
from lamina.runtime import saved, waiting
from lamina.runtime.adapters import Adapters
from lamina.runtime.answers import Answer
from lamina.runtime.embedder import Embedder
from lamina.runtime.engine import Engine
from lamina.runtime.intake import Intake, is_conversation, listed, refuse_errors
from lamina.runtime.picker import Picker
from lamina.runtime.profile import Profile
from lamina.runtime.sampling import defaults_from
from lamina.runtime.sequences import Sequences
from lamina.runtime.setup import Setup
from lamina.runtime.speculation.choice import choose_drafter
from lamina.runtime.speculation.drafter import Drafter
from lamina.text import Message, Tokenizer

Prompt = (
    str | Sequence[Any] | np.ndarray | jax.Array
)  # text, ids, input embeddings, or a list that mixes the two
Conversation = Sequence[Message]
Path = str | os.PathLike[str]


def load(source: Path, **options: Any) -> LLM:
    """Load a GGUF file, `org/repo:Q4_K_M`, or a safetensors folder or repo. See `LoadOptions`."""
    with jax.set_mesh(None):  # a mesh that the caller has set is not this model's
        return LLM(Setup.open(source, options))


class LLM:
    """A loaded model. Any thread may call it. Give `GenerateOptions`, or `ChatOptions`, as keywords."""

    def __init__(self, setup: Setup, tokenizer: Tokenizer | None = None) -> None:
        checkpoint, self._setup = setup.blueprint.checkpoint, setup
        self.name, self.budget = checkpoint.name, setup.budget
        self.tokenizer = setup.tokenizer() if tokenizer is None else tokenizer
        self.context, self.backend = setup.budget.context, setup.outline.backend
        self.implementations = setup.outline.implementations()  # also checks Pallas kernels on the device
        self.chat_defaults = defaults_from(checkpoint.metadata)
        drafting = choose_drafter(setup.options.speculate, self.tokenizer), setup.options.draft_length
        self._engine = Engine(setup.load_weights(), setup.budget, self.name, *drafting)
        self._close = weakref.finalize(self, self._engine.close)
        self.adapters = Adapters(self._engine, setup.adapters, setup.options)
        self._intake = Intake(
            self._engine, self.tokenizer, self.adapters, setup.options.prefix_cache, self.chat_defaults
        )
        self.sequences = Sequences(self._engine, self.adapters, setup.fingerprint)
        self._embedder = Embedder(self._engine, self.tokenizer, self.adapters, setup.blueprint)

    @property
    def model(self) -> Decoder:
        """The weights, for `lamina.functional`."""
        return self._engine.weights

    @property
    def drafter(self) -> Drafter | None:
        """What `speculate=` chose, once it has been told of every request that has ended."""
        return self._engine.call(lambda: self._engine.drafter)

    @property
    def activity(self) -> Activity:
        """What the engine is doing at this moment. Reading it holds no step up."""
        return self._engine.activity()

    def generate(self, prompt: Prompt, **options: Any) -> Any:
        """The `Completion` of a prompt, or with `n=` a list of them."""
        return self._run(self._intake.generating(prompt, self._intake.settings(options, is_chat=False)))

    def chat(self, messages: Conversation, **options: Any) -> Any:
        """Like `generate`, for the assistant's next turn."""
        return self._run(self._intake.generating(messages, self._intake.settings(options, is_chat=True)))

    def generate_batch(
        self,
        prompts: Iterable[Any],
        *,
        progress: bool | None = None,
        return_errors: bool = False,
        **options: Any,
    ) -> list[Any]:
        """What `generate` gives for each prompt alone. A dict holds a `prompt` and options of its own."""
        jobs = self._jobs(listed(prompts, "prompts"), options, is_chat=False)
        return self._gather(jobs, progress, return_errors)

    def chat_batch(
        self,
        conversations: Iterable[Any],
        *,
        progress: bool | None = None,
        return_errors: bool = False,
        **options: Any,
    ) -> list[Any]:
        """What `chat` gives for each conversation alone. A dict holds `messages` and options of its own."""
        jobs = self._jobs(listed(conversations, "conversations"), options, is_chat=True)
        return self._gather(jobs, progress, return_errors)

    def as_completed(self, requests: Iterable[Any], **options: Any) -> Generator[tuple[int, Any]]:
        """Each request's index, with its result or its error, as it ends. Requests are read lazily."""
        jobs = self._jobs(listed(requests, "requests"), options)
        return self._keeping_open(waiting.as_completed(self._engine, jobs))

    def stream(self, prompt: Prompt | Conversation, **options: Any) -> Generator[Piece]:
        """A piece for each token, then one with the `completion`. Closing the generator cancels the rest."""
        return self._keeping_open(waiting.stream(self._engine, self._answers(prompt, options)))

    async def astream(self, prompt: Prompt | Conversation, **options: Any) -> AsyncGenerator[Piece]:
        """`stream`, for asyncio."""
        answers = await asyncio.to_thread(self._answers, prompt, options)
        async with contextlib.aclosing(waiting.astream(self._engine, [answers])) as pieces:
            async for _, piece in pieces:
                yield piece

    async def astream_batch(
        self, requests: Iterable[Any], **options: Any
    ) -> AsyncGenerator[tuple[int, Piece]]:
        """The pieces of requests like those of `as_completed`, each with its request's index."""
        groups = await _checked(
            self._intake.each(self._intake.answers, listed(requests, "requests"), options)
        )
        async with contextlib.aclosing(waiting.astream(self._engine, groups)) as pieces:
            async for piece in pieces:
                yield piece

    async def agenerate_batch(self, requests: Iterable[Any], **options: Any) -> list[Any]:
        """`generate_batch` and `chat_batch`, for asyncio. Cancelling it cancels the requests."""
        jobs = self._jobs(listed(requests, "requests"), options)
        return await waiting.agather(self._engine, await _checked(jobs))

    async def ascore_batch(self, pairs: Iterable[tuple[Prompt, Prompt]], **options: Any) -> list[Score]:
        """`score_batch`, for asyncio."""
        jobs = self._intake.scorings(listed(pairs, "pairs"), options)
        return await waiting.agather(self._engine, await _checked(jobs))

    def score(self, context: Prompt, continuations: Iterable[Prompt], **options: Any) -> list[Score]:
        """How likely each continuation is. The context is computed once. See `ScoreOptions`."""
        return self.score_batch(((context, one) for one in listed(continuations, "continuations")), **options)

    def score_batch(
        self,
        pairs: Iterable[tuple[Prompt, Prompt]],
        *,
        progress: bool | None = None,
        return_errors: bool = False,
        **options: Any,
    ) -> list[Any]:
        """A `Score` for each pair of a context and a continuation."""
        jobs = self._intake.scorings(listed(pairs, "pairs"), options)
        return self._gather(jobs, progress, return_errors)

    def logits(self, token_ids: Prompt, **adapters: Any) -> np.ndarray:
        """float32[tokens, vocabulary]. Row `i` predicts the token after `token_ids[i]`."""
        return self._run(self._intake.all_logits(token_ids, self.adapters.choose(adapters)))

    def embed(self, texts: str | Iterable[Any], *, progress: bool | None = None, **options: Any) -> Any:
        """float32[texts, width], or with `pooling="none"` a list of [tokens, width]. See `EmbedOptions`."""
        return self._embedder.embed(texts, options, progress)

    def rerank(
        self, query: str, documents: Iterable[str], *, progress: bool | None = None, **options: Any
    ) -> list[Ranked]:
        """The documents with their scores, the most relevant first. See `RerankOptions`."""
        return self._embedder.rerank(query, documents, options, progress)

    async def aembed(self, texts: str | Iterable[Any], **options: Any) -> Any:
        """`embed`, for asyncio."""
        return await _until_cancelled(self._embedder.embed, texts, options, False)

    async def arerank(self, query: str, documents: Iterable[str], **options: Any) -> list[Ranked]:
        """`rerank`, for asyncio."""
        return await _until_cancelled(self._embedder.rerank, query, documents, options, False)

    def decode(self, batch: Batch) -> np.ndarray:
        """Add a batch to `sequences`, and return the logits of its flagged entries."""
        return self.sequences.decode(batch)

    def sampler(self, prompt: Prompt = (), **options: Any) -> Picker:
        """Its `sample(logits)` draws the tokens after a prompt, one for each call."""
        return Picker(self._intake, self.backend, prompt, options)

    def resume(self, completion: Completion, max_tokens: int | None = None) -> Completion:
        """Add to a completion that stopped for length. The result is what one longer run would have given."""
        return self._run(self._intake.resuming(completion, max_tokens))

    def save(self, completion: Completion, path: Path) -> None:
        """Write a folder with its tokens, keys and values, settings and seed."""
        saved.save(self._engine, self._intake, self._setup.fingerprint, completion, path)

    def restore(self, path: Path) -> Completion:
        """Read what `save` wrote. Its keys and values go into the prefix cache."""
        return saved.restore(self._engine, self._intake, self._setup.fingerprint, path)

    def save_weights(self, path: Path) -> None:
        """Write a folder that `lamina.load` opens quickly."""
        self._setup.save_weights(path)

    def warm_up(self) -> None:
        """Compile now every program that a request may need."""
        for sizes in self.budget.buckets:
            self._engine.call(functools.partial(self._engine.warm_up, *sizes))
        self._embedder.warm_up()

    def clear_prefix_cache(self, completion: Completion | None = None) -> None:
        """Forget every prefix, or only those of one completion."""
        if not isinstance(completion, Completion | None):
            raise LaminaError(f"clear_prefix_cache takes a Completion, not {type(completion).__name__}")
        self._engine.call(functools.partial(self._engine.clear_prefix_cache, completion))

    def profile(self) -> Profile:
        """A context that records the time of each op."""
        return Profile()

    def close(self) -> None:
        """Free the weights and the cache. Dropping the last reference does so too."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LLM {self.name}: context={self.context}, {self.backend}>"

    def _answers(self, given: Any, options: dict[str, Any]) -> list[Answer]:
        return self._intake.answers(given, self._intake.settings(options, is_conversation(given)))

    def _jobs(
        self, items: Iterable[Any], options: dict[str, Any], is_chat: bool | None = None
    ) -> Iterable[waiting.Job | LaminaError]:
        return self._intake.each(self._intake.generating, items, options, is_chat)

    def _run(self, job: waiting.Job) -> Any:
        return waiting.gather(self._engine, [job])[0]

    def _gather(
        self, jobs: Iterable[waiting.Job | LaminaError], progress: bool | None, return_errors: bool
    ) -> list[Any]:
        return waiting.gather(
            self._engine, list(jobs if return_errors else refuse_errors(jobs)), progress, return_errors
        )

    def _keeping_open(self, results: Generator[Any]) -> Generator[Any]:
        """This generator holds `self`, so the model outlives it."""
        yield from results


async def _checked[Made](made: Iterable[Made | LaminaError]) -> list[Made]:
    """On a thread, as tokenizing and compiling grammars would hold the event loop up."""
    return await asyncio.to_thread(list, refuse_errors(made))


async def _until_cancelled[Result](work: Callable[..., Result], *arguments: Any) -> Result:
    """Cancelling a task does not stop its thread, so `work` also gets an event to watch."""
    unwanted = threading.Event()
    try:
        return await asyncio.to_thread(work, *arguments, unwanted)
    finally:
        unwanted.set()
