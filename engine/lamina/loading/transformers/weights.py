"""transformers' tensors under GGUF's names, and in its order of rows."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import gguf
import numpy as np

from lamina.loading.settings import file_error
from lamina.loading.tensor import Tensor, Vector
from lamina.loading.transformers.config import Config
from lamina.loading.transformers.files import read_safetensors


@dataclass(frozen=True, eq=False)
class ReorderedTensor(Tensor):
    source: Tensor = field(repr=False)
    order: np.ndarray = field(repr=False)

    def read_rows(self, rows: range) -> np.ndarray:
        return self.source.read()[self.order[rows.start : rows.stop]]

    def release_rows(self, rows: range) -> None:
        self.source.release()


def translate_weights(config: Config, files: list[Path]) -> dict[str, Tensor]:
    names = gguf.get_tensor_name_map(config.family.architecture, config.layers)
    tensors: dict[str, Tensor] = {}
    for path in files:
        for stored in read_safetensors(path):
            if stored.name.endswith(
                ".rotary_emb.inv_freq"
            ):  # a cache in old files; transformers skips it too
                continue
            name = names.get_name(stored.name, try_suffixes=(".weight", ".bias"))
            if name is None or not name.endswith((".weight", ".bias")):
                raise file_error(path, f"unknown tensor {stored.name}")
            if name in tensors:
                raise file_error(path, f"duplicate tensor {stored.name}")
            tensors[name] = _translated(config, replace(stored, name=name))
    _check_optional_tensors(config, tensors)
    if config.rope_factors is not None:
        tensors["rope_freqs.weight"] = Vector.of("rope_freqs.weight", config.rope_factors)
    return tensors


def _role(name: str) -> str:
    return name.split(".")[-2]


def _translated(config: Config, tensor: Tensor) -> Tensor:
    order = _rope_order(config, tensor)
    if len(tensor.shape) == 1:
        values = gguf.dequantize(tensor.read(), tensor.type)
        return Vector.of(tensor.name, values if order is None else values[order])
    return tensor if order is None else ReorderedTensor(tensor.name, tensor.type, tensor.shape, tensor, order)


def _rope_order(config: Config, tensor: Tensor) -> np.ndarray | None:
    """For Q and K, the order of rows that puts value i of a head next to value i + half."""
    heads = {"attn_q": config.heads, "attn_k": config.kv_heads}.get(_role(tensor.name))
    if heads is None or not config.family.adjacent_rope:
        return None
    if tensor.shape[0] != heads * config.head_size or len(tensor.shape) > 2:
        raise config.error(f"{heads} heads of {config.head_size} do not fit {tensor.name} {tensor.shape}")
    return adjacent_pairs(tensor.shape[0], config.head_size)


def adjacent_pairs(rows: int, head_size: int) -> np.ndarray:
    return np.arange(rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()


def _check_optional_tensors(config: Config, tensors: dict[str, Tensor]) -> None:
    """In GGUF a tensor's absence is a setting, so it must agree with the config."""
    if "output.weight" not in tensors and not config.setting("tie_word_embeddings", bool, False):
        raise config.error("tie_word_embeddings is false, but the weights have no lm_head.weight")
    for flag, roles in config.family.bias_flags.items():
        expected = config.setting(flag, bool, False)
        for name in (f"blk.{layer}.{role}.bias" for layer in range(config.layers) for role in roles):
            if (name in tensors) != expected:
                raise config.error(
                    f"{flag} is {expected}, but the weights {'lack' if expected else 'have'} {name}"
                )
