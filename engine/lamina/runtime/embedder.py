"""`embed` and `rerank`. Their batches run on the engine's thread, between its steps."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from lamina.errors import LaminaError
from lamina.models.blueprint import Blueprint
from lamina.models.overlay import Overlay
from lamina.options import parse
from lamina.options.embed import EmbedOptions, Norm, Pooling, RerankOptions
from lamina.results import Ranked
from lamina.runtime.adapters import Adapters
from lamina.runtime.batch import bucket
from lamina.runtime.engine import Engine
from lamina.runtime.intake import listed
from lamina.runtime.programs import on_host
from lamina.runtime.texts import Texts, hidden_states, scores
from lamina.runtime.waiting import progress_bar
from lamina.text import Tokenizer
from lamina.text.framing import RERANK_TEMPLATE, Framed, Framer

# The tokens of a batch. Only a longer text gets a bucket of its own, the next power of two.
CPU_SIZES, ACCELERATOR_SIZES = (64, 512), (64, 512, 4096)
TOKENS_PER_TEXT = 16  # batches of shorter texts are not full
POOLINGS: dict[int, Pooling] = {1: "mean", 2: "first", 3: "last"}  # by GGUF's numbers
ORDERS = {"l2": 2, "l1": 1, "max": np.inf}

type Unwanted = threading.Event | None  # once it is set, no further batch starts


class Embedder:
    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, adapters: Adapters, blueprint: Blueprint
    ) -> None:
        self._engine, self._tokenizer, self._adapters, self._blueprint = (
            engine,
            tokenizer,
            adapters,
            blueprint,
        )
        self._sizes = (
            CPU_SIZES if engine.programs.compiler.devices[0].platform == "cpu" else ACCELERATOR_SIZES
        )
        self._has_states = any(group.recurrent for group in engine.weights.cache_groups)

    def embed(
        self, texts: Any, given: Mapping[str, Any], progress: bool | None, unwanted: Unwanted = None
    ) -> Any:
        if isinstance(texts, str):
            return self.embed([texts], given, progress, unwanted)[0]
        if cause := self._blueprint.checkpoint.setting("lamina.cannot_embed", str, ""):
            raise self._blueprint.error(cause)
        options, overlay = self._settings(EmbedOptions, given)
        pooling, norm = options.pooling or self._usual_pooling(), options.norm or self._usual_norm()
        framer, width = self._framer(), self._engine.budget.width
        framed = _each(lambda text: framer.text(text, options.prefix, options.truncate), texts, "text")
        vectors: Any = (
            [None] * len(framed) if pooling == "none" else np.empty((len(framed), width), np.float32)
        )
        for first, lengths, hidden in self._run(hidden_states, framed, overlay, progress, unwanted):
            found = _normalized(self._finite(_pooled(hidden, lengths, pooling)), norm)
            vectors[first : first + len(lengths)] = (
                np.split(found, lengths.cumsum()[:-1]) if pooling == "none" else found
            )
        return vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        given: Mapping[str, Any],
        progress: bool | None,
        unwanted: Unwanted = None,
    ) -> list[Ranked]:
        options, overlay = self._settings(RerankOptions, given)
        self._check_reranks()
        if not isinstance(query, str):
            raise LaminaError(f"the query must be a string, not of type {type(query).__name__}")
        framer, documents = self._framer(), list(listed(documents, "documents"))
        framed = _each(lambda text: framer.pair(query, text, options.truncate), documents, "document")
        found: list[float] = []
        for _, lengths, values in self._run(scores, framed, overlay, progress, unwanted):
            found += self._finite(values[: len(lengths)]).tolist()
        return sorted(
            map(Ranked, range(len(found)), found, documents, strict=True), key=lambda ranked: -ranked.score
        )

    def warm_up(self) -> None:
        """A batch of each usual size, if this is what the model is for."""
        model, longest = self._engine.weights, self._engine.budget.context
        is_meant = model.head or not model.causal or self._blueprint.setting("pooling_type", int, 0)
        for size in self._sizes if is_meant else ():
            length = min(size, longest)
            texts = [Framed(np.zeros(length, np.int32), length)] * min(size // length, self._most_texts(size))
            self._start(scores if model.head else hidden_states, texts, None)

    def _settings(self, kind: type, given: Mapping[str, Any]) -> tuple[Any, Overlay | None]:
        options: RerankOptions = parse(kind, self._adapters.by_name(given))
        chosen = self._adapters.as_objects({"lora": options.lora, "control": options.control})
        return options, Overlay.of(self._engine.weights, **chosen)

    def _framer(self) -> Framer:
        return Framer(self._tokenizer, self._blueprint.checkpoint.metadata, self._engine.budget.context)

    def _usual_pooling(self) -> Pooling:
        otherwise: Pooling = "last" if self._engine.weights.causal else "mean"
        return POOLINGS.get(self._blueprint.setting("pooling_type", int, 0), otherwise)

    def _usual_norm(self) -> Norm:
        return "l2" if self._blueprint.setting("lamina.normalize", bool, True) else "none"

    def _check_reranks(self) -> None:
        model, checkpoint = self._engine.weights, self._blueprint.checkpoint
        if not model.head:
            raise checkpoint.error(
                "it is no reranker: it has no cls.output.weight; compare embeddings instead"
            )
        if len(model.head.labels) > 2:
            raise checkpoint.error(f"a reranker has one or two labels, not {len(model.head.labels)}")
        if model.causal:
            checkpoint.setting(RERANK_TEMPLATE, str)
        elif not model.head.pooler:
            raise checkpoint.error(
                "the tensor cls.weight is missing, so the ranking would not be the original model's. "
                "llama.cpp's converter drops BERT's pooler; load the safetensors, or use `lamina convert`"
            )

    def _finite(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise self._blueprint.error(
                "the model gave NaN or infinity; `lamina inspect --check` may say why"
            )
        return values

    def _run(
        self,
        function: Callable[..., Any],
        texts: list[Framed],
        overlay: Overlay | None,
        progress: bool | None,
        unwanted: Unwanted,
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each batch's first index, lengths and result. The next batch runs while one is being used."""
        started: list[tuple[int, np.ndarray, jax.Array]] = []
        with progress_bar(len(texts), progress) as advance:
            for batch in [*self._batches(texts), None]:
                if unwanted and unwanted.is_set():
                    raise LaminaError("the call was cancelled")
                if batch:
                    started.append(
                        (batch.start, *self._start(function, texts[batch.start : batch.stop], overlay))
                    )
                if len(started) > bool(batch):
                    first, lengths, result = started.pop(0)
                    yield first, lengths, on_host(result)
                    for _ in lengths:
                        advance()

    def _most_texts(self, size: int) -> int:
        most = min(size, self._sizes[-1]) // TOKENS_PER_TEXT
        return min(most, self._engine.budget.max_sequences) if self._has_states else most

    def _batches(self, texts: list[Framed]) -> Iterator[range]:
        first, tokens, size = 0, 0, self._sizes[-1]
        for index, (ids, _) in enumerate(texts):
            if index > first and (tokens + len(ids) > size or index - first == self._most_texts(size)):
                yield range(first, index)
                first, tokens = index, 0
            tokens += len(ids)
        if texts:
            yield range(first, len(texts))

    def _start(
        self, function: Callable[..., Any], texts: list[Framed], overlay: Overlay | None
    ) -> tuple[np.ndarray, jax.Array]:
        tokens, engine = sum(len(text.ids) for text in texts), self._engine
        fitting = (size for size in self._sizes if tokens <= size and len(texts) <= self._most_texts(size))
        size = next(fitting, bucket(tokens))
        packed = Texts.pack(texts, size, self._most_texts(size) if size in self._sizes else 1, overlay)
        leaves, structure = jax.tree.flatten(packed)
        name = function, structure, *(leaf.shape for leaf in leaves)

        def call() -> jax.Array:
            return engine.programs.compiler.call(
                name, lambda model, _, texts: function(model, texts), ((P(), P()), P()), None, packed
            )

        return packed.lengths[: len(texts)], engine.call(call)


def _each(frame: Callable[[Any], Framed], texts: Any, noun: str) -> list[Framed]:
    """All are checked before any is run."""
    framed: list[Framed] = []
    for text in listed(texts, f"{noun}s"):
        try:
            framed.append(frame(text))
        except LaminaError as error:
            start = f" ({text[:30]!r}{'...' * (len(text) > 30)})" if isinstance(text, str) else ""
            raise type(error)(f"{noun} {len(framed)}{start}: {error}") from None
    return framed


def _pooled(hidden: np.ndarray, lengths: np.ndarray, pooling: Pooling) -> np.ndarray:
    """On the host, where the order of a text's sum is its own."""
    ends = lengths.cumsum()
    if pooling == "mean":
        spans = zip(ends - lengths, ends, strict=True)
        return np.stack([hidden[start:end].mean(0) for start, end in spans])
    return hidden[{"first": ends - lengths, "last": ends - 1, "none": np.arange(ends[-1])}[pooling]]


def _normalized(vectors: np.ndarray, norm: Norm) -> np.ndarray:
    if norm == "none":
        return vectors
    sizes = np.linalg.norm(vectors.astype(np.float64), ORDERS[norm], axis=1, keepdims=True)
    return (vectors / np.where(sizes > 0, sizes, 1)).astype(np.float32)
