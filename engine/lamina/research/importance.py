"""The importance matrix: how large the inputs to each column of each weight are, for `llama-quantize`."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lamina import display
from lamina.errors import LaminaError
from lamina.llm import LLM
from lamina.loading.adapters.base import EMBEDDING, OUTPUT
from lamina.loading.writing import write_gguf
from lamina.models.decoder import Decoder
from lamina.options import parse
from lamina.options.imatrix import ImatrixOptions
from lamina.research.prompts import whole_model
from lamina.runtime.waiting import progress_bar

READERS = {  # of each activation in a block
    "attention_input": ("attn_q", "attn_k", "attn_v"),
    "heads": ("attn_output",),
    "mlp_input": ("ffn_gate", "ffn_up"),
    "mlp": ("ffn_down",),
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ImportanceMatrix:
    """For each weight by its GGUF name, sums over the tokens of each column's input, and of its square."""

    sums: dict[str, np.ndarray]
    squares: dict[str, np.ndarray]
    chunks: int
    chunk_tokens: int

    @property
    def tokens(self) -> int:
        return self.chunks * self.chunk_tokens

    def save(self, path: str | os.PathLike[str], *, dataset: str = "text", overwrite: bool = False) -> Path:
        """As llama.cpp's GGUF file. `dataset` names the text, there and in models quantized with it."""
        metadata = {
            "general.type": "imatrix",
            "imatrix.datasets": [dataset],
            "imatrix.chunk_count": np.uint32(self.chunks),
            "imatrix.chunk_size": np.uint32(self.chunk_tokens),
        }
        tensors = {}
        for name in sorted(self.squares):
            tensors[f"{name}.in_sum2"], tensors[f"{name}.in_sum"] = self.squares[name], self.sums[name]
            tensors[f"{name}.counts"] = np.array([self.tokens])
        return write_gguf(path, metadata, tensors, overwrite=overwrite)

    def __repr__(self) -> str:
        return f"<ImportanceMatrix of {len(self.squares)} weights, over {self.tokens} tokens>"

    def _repr_html_(self) -> str:
        rows = [
            (name, len(squares), *(f"{f(squares) / self.tokens:.4g}" for f in (np.median, np.max)))
            for name, squares in self.squares.items()
        ]
        return display.block(
            display.note(f"Each column's mean squared input, over {self.tokens} tokens."),
            display.table(("weight", "columns", "median", "largest"), rows),
        )


def importance_matrix(
    llm: LLM, text: str | Iterable[int], *, progress: bool | None = None, **options: Any
) -> ImportanceMatrix:
    """Measure it on text or ids, in chunks as `llama-imatrix` does. Give `ImatrixOptions` as keywords."""
    model, settings = whole_model(llm), parse(ImatrixOptions, options)
    chunks, totals = _chunks(llm, text, settings), dict[str, np.ndarray]()
    readers = _readers(model, settings.output_matrix)
    adapters = llm.adapters.as_objects({})
    with progress_bar(len(chunks), progress) as advance:
        for index, chunk in enumerate(chunks):
            for name, moments in jax.device_get(_moments(model, chunk, adapters)).items():
                if not np.isfinite(moments).all():
                    raise LaminaError(f"{llm.name}: {name} holds NaN or infinity in chunk {index}")
                totals[name] = totals.get(name, 0) + moments.astype(np.float64)
            advance()
    sums, squares = ({weight: totals[name][power] for weight, name in readers.items()} for power in (0, 1))
    return ImportanceMatrix(sums, squares, *chunks.shape)


def _chunks(llm: LLM, text: str | Iterable[int], options: ImatrixOptions) -> np.ndarray:
    tokenizer, size = llm.tokenizer, options.chunk_tokens
    if size > llm.context:
        raise LaminaError(f"{llm.name}: a chunk has {size} tokens, but the context holds {llm.context}")
    if isinstance(text, str):
        ids = tokenizer.encode(text, special=options.special, add_eos=False)
    else:
        ids = tokenizer.check_ids(text)
    if len(ids) < size:
        raise LaminaError(f"the text has {len(ids)} tokens, but one chunk needs {size}")
    chunks = np.array(ids[: len(ids) // size * size], np.int32).reshape(-1, size)[: options.chunks]
    bos = tokenizer.encode("", add_eos=False)  # empty if the model adds none
    chunks[:, : len(bos)] = bos
    return chunks


def _readers(model: Decoder, with_output: bool) -> dict[str, str]:
    """The activation that each weight reads."""
    readers = {
        f"{block.name}.{weight}.weight": f"{block.name}.{kind}"
        for block in model.blocks
        for kind, weights in READERS.items()
        for weight in weights
    }
    return readers | ({EMBEDDING if model.output is None else OUTPUT: "output_input"} if with_output else {})


@jax.jit
def _moments(model: Decoder, ids: jax.Array, adapters: dict[str, Any]) -> dict[str, jax.Array]:
    """The logits are unused, so they are never computed."""
    seen: dict[str, jax.Array] = {}
    model(ids, seen.setdefault, **adapters)
    inputs = {name: seen[name].reshape(len(ids), -1) for name in _readers(model, True).values()}
    return {name: jax.numpy.stack([x.sum(0), (x * x).sum(0)]) for name, x in inputs.items()}
