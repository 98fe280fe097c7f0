"""Models in the shapes of real ones, with no file behind them, for benchmarks and compile checks."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType

from lamina.loading import Checkpoint, Tensor
from lamina.models.blueprint import Blueprint
from lamina.models.decoder import Decoder
from lamina.models.families import outline
from lamina.runtime.batch import MicroBatch
from lamina_ops import Backend, QuantizedMatrix
from lamina_ops.quant.seeded import seeded_matrix


@dataclasses.dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool


SHAPES = {
    "llama-3.1-8b": Shape(32, 4096, 14336, 32, 8, 128256, tied=False),
    "llama-3.2-1b": Shape(16, 2048, 8192, 32, 8, 128256, tied=True),
}


class _Unwritten(Tensor):
    def read_rows(self, rows: range) -> np.ndarray:
        raise NotImplementedError("this tensor has only a shape")

    def release_rows(self, rows: range) -> None:
        pass


def blueprint_of(shape: Shape, type: str, backend: Backend) -> Blueprint:
    """`type` is that of every matrix, or Q4_K_M for llama.cpp's mix of Q4_K and Q6_K."""
    usual, finer = ("Q4_K", "Q6_K") if type == "Q4_K_M" else (type, type)
    width, hidden, kv = shape.width, shape.hidden, shape.width // shape.heads * shape.kv_heads
    tensors: dict[str, tuple[Any, ...]] = {
        "token_embd": (usual, shape.vocabulary, width),
        "output_norm": ("F32", width),
    }
    tensors["token_embd" if shape.tied else "output"] = finer, shape.vocabulary, width
    for index in range(shape.layers):
        eighth = shape.layers // 8
        mixed = finer if not eighth <= index < 7 * shape.layers // 8 or (index - eighth) % 3 == 2 else usual
        layer = {
            "attn_norm": ("F32", width), "attn_q": (usual, width, width), "attn_k": (usual, kv, width),
            "attn_v": (mixed, kv, width), "attn_output": (usual, width, width), "ffn_norm": ("F32", width),
            "ffn_gate": (usual, hidden, width), "ffn_up": (usual, hidden, width),
            "ffn_down": (mixed, width, hidden),
        }  # fmt: skip
        tensors |= {f"blk.{index}.{name}": entry for name, entry in layer.items()}
    keys = {
        "block_count": shape.layers, "embedding_length": width, "feed_forward_length": hidden,
        "attention.head_count": shape.heads, "attention.head_count_kv": shape.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 5e5, "context_length": 131072,
    }  # fmt: skip
    metadata = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in keys.items()}
    listed = (
        _Unwritten(f"{name}.weight", GGMLQuantizationType[entry[0]], entry[1:])
        for name, entry in tensors.items()
    )
    return Blueprint(
        Checkpoint(f"{shape} {type}", metadata, {tensor.name: tensor for tensor in listed}, []), backend
    )


def seeded_model(blueprint: Blueprint) -> Decoder:
    """Its weights are made on the device, and its text means nothing."""

    def fill(seed: int, leaf: Any) -> Any:
        if isinstance(leaf, QuantizedMatrix):
            return seeded_matrix(leaf.format, *leaf.shape, blueprint.backend, seed)
        return jnp.ones(leaf.shape, leaf.dtype) if blueprint.part_for(leaf) else jnp.asarray(leaf)

    leaves, tree = jax.tree.flatten(
        outline(blueprint), is_leaf=lambda leaf: isinstance(leaf, QuantizedMatrix)
    )
    return jax.tree.unflatten(tree, [fill(seed, leaf) for seed, leaf in enumerate(leaves)])


def abstract_step_arguments(model: Decoder, tokens: int, context: int = 4096) -> tuple[Any, ...]:
    """What `step` takes, as shapes, for a bucket of `tokens` and a cache of 16 contexts."""
    table, outputs = np.zeros((16, context // model.backend.page_size)), min(tokens, 16)
    batch = MicroBatch.pack([], table, tokens, outputs)
    batch = dataclasses.replace(batch, sampling=jax.tree.map(lambda x: np.full(outputs, x), batch.sampling))
    keys = np.zeros((outputs, 2), np.uint32)
    return jax.eval_shape(lambda model: (model, model.empty_cache(table.size), batch, keys), model)
