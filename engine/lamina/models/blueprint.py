"""A model is first built from shapes alone, so that a bad file is refused before any weight is read."""

import math
from typing import Any, NamedTuple

import gguf
import jax
import numpy as np
from jax.sharding import Mesh

from lamina.loading import Checkpoint, Tensor
from lamina.models.sharding import TENSOR, Cut
from lamina.options.cache import CacheOptions, cache_rules
from lamina_ops import FORMATS, Backend, Encoding, QuantizedMatrix, default_cache_type

MAX_COUNT = 1 << 24  # of anything that a key counts: layers, heads, columns, positions


class Part(NamedTuple):
    """What a stand-in stands for."""

    tensor: Tensor
    cut: Cut | None


class Blueprint:
    """Hands a family its settings, and stand-ins for its tensors in the shapes that one device holds."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        mesh: Mesh | None = None,
        cache: CacheOptions | None = None,
    ) -> None:
        self.checkpoint, self.backend, self.mesh, self.error = checkpoint, backend, mesh, checkpoint.error
        self.architecture = checkpoint.setting("general.architecture", str)
        self.shards = 1 if mesh is None else mesh.shape[TENSOR]
        self._parts: dict[int, Part] = {}  # by the id of each one's stand-in
        self._unclaimed = dict(checkpoint.tensors)
        cache = cache or CacheOptions()
        self._cache_rules = cache_rules(cache.kv_cache) if cache.kv_cache else []
        self._rotates = cache.kv_hadamard

    def setting(self, key: str, kind: type, *default: Any) -> Any:
        """A key under the architecture's name."""
        return self.checkpoint.setting(f"{self.architecture}.{key}", kind, *default)

    def count(self, key: str, *default: int) -> int:
        return self._within(key, self.setting(key, int, *default), MAX_COUNT)

    def positive(self, key: str, *default: float) -> float:
        return self._within(key, self.setting(key, float, *default), 1e30)

    def cache_encodings(self, layer: int) -> tuple[Encoding, Encoding]:
        """Of a layer's keys and of its values."""
        layers = self.count("block_count")
        types: tuple[Any, Any] = (default_cache_type(self.backend),) * 2
        for rule in self._cache_rules:
            if rule.layers and rule.layers.stop > layers:
                raise self.error(
                    f"kv_cache names layer {rule.layers[-1]}, but the layers are 0 to {layers - 1}"
                )
            if rule.layers is None or layer in rule.layers:
                types = rule.keys, rule.values
        keys, values = (Encoding(type, self._rotates and Encoding(type).is_quantized) for type in types)
        return keys, values

    def has(self, name: str) -> bool:
        return name in self.checkpoint.tensors

    def block_size(self, name: str) -> int:
        """A matrix's columns can be cut only at multiples of this."""
        return gguf.GGML_QUANT_SIZES[self.checkpoint.tensors[name].type][0] if self.has(name) else 1

    def matrix(self, name: str, rows: int, columns: int, cut: Cut) -> QuantizedMatrix:
        tensor, shape = self.claim(name, rows, columns), [rows, columns]
        shape[cut.axis] = cut.size
        if cut.axis == 1 and cut.size % self.block_size(name):
            raise self.error(
                f"{self.shards} shards would each take {cut.size} columns of {name}, which splits its "
                f"{tensor.type.name} blocks of {self.block_size(name)}; use a smaller tensor axis"
            )
        matrix = QuantizedMatrix.abstract(FORMATS[tensor.type.name], shape[0], shape[1], self.backend)
        self._parts[id(matrix.words)] = Part(tensor, cut)
        return matrix

    def vector(self, name: str, size: int, cut: Cut | None = None) -> Any:
        stand_in = jax.ShapeDtypeStruct((cut.size if cut else size,), np.float32)
        self._parts[id(stand_in)] = Part(self.claim(name, size), cut)
        return stand_in

    def claim(self, name: str, *shape: int) -> Tensor:
        if (tensor := self._unclaimed.pop(name, None)) is None:
            raise self.error(f"the tensor {name} is missing")
        if tensor.shape != shape:
            raise self.error(f"the tensor {name} has the shape {tensor.shape}, but the keys imply {shape}")
        if tensor.type.name not in FORMATS:
            raise self.error(f"the tensor {name} has the type {tensor.type.name}, which Lamina cannot run")
        return tensor

    def check_all_claimed(self) -> None:
        for name in self._unclaimed:
            raise self.error(
                f"the {self.architecture} architecture as implemented has no use for the tensor {name}"
            )

    def part_for(self, leaf: Any) -> Part | None:
        """None for a leaf that is no stand-in, but an array that the family computed."""
        return self._parts.get(id(leaf))

    def _within(self, key: str, value: Any, limit: float) -> Any:
        if not 0 < value <= limit:
            raise self.error(f"{self.architecture}.{key} must be above 0 and at most {limit}, not {value}")
        return value


def byte_count(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
