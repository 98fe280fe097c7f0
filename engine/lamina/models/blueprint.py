"""A model is first built from shapes alone, so that a bad file is refused before any weight is read."""

import contextlib
import math
import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import gguf
import jax
import numpy as np

from lamina.loading import Checkpoint, Tensor
from lamina_ops import FORMATS, Backend, QuantizedMatrix
from lamina_ops.backend import default_device

HUGE_PAGE = 2 << 20
MAX_COUNT = 1 << 24  # of anything that a key counts: layers, heads, columns, positions

Tree = TypeVar("Tree")


class Blueprint:
    """Hands a family its settings and stand-ins for its tensors, and later swaps the weights in."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.checkpoint, self.backend, self.error = checkpoint, backend, checkpoint.error
        self.architecture = checkpoint.setting("general.architecture", str)
        self._tensors: dict[int, Tensor] = {}  # by the id of each one's stand-in
        self._unclaimed = dict(checkpoint.tensors)

    def setting(self, key: str, kind: type, *default: Any) -> Any:
        """A key under the architecture's name."""
        return self.checkpoint.setting(f"{self.architecture}.{key}", kind, *default)

    def count(self, key: str, *default: int) -> int:
        return self._within(key, self.setting(key, int, *default), MAX_COUNT)

    def positive(self, key: str, *default: float) -> float:
        return self._within(key, self.setting(key, float, *default), 1e30)

    def has(self, name: str) -> bool:
        return name in self.checkpoint.tensors

    def matrix(self, name: str, rows: int, columns: int) -> QuantizedMatrix:
        tensor = self.claim(name, rows, columns)
        matrix = QuantizedMatrix.abstract(FORMATS[tensor.type.name], rows, columns, self.backend)
        self._tensors[id(matrix.words)] = tensor
        return matrix

    def vector(self, name: str, size: int) -> Any:
        stand_in = jax.ShapeDtypeStruct((size,), np.float32)
        self._tensors[id(stand_in)] = self.claim(name, size)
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

    def fill(self, model: Tree, threads: int) -> Tree:
        """The model with its weights in place of the stand-ins."""
        stand_ins, structure = jax.tree.flatten(model)
        device = default_device()  # other threads would not follow a `jax.default_device` block in this one
        allocate = _arena(stand_ins) if device.platform == "cpu" else _zeros

        def read(stand_in: Any) -> Any:
            if (tensor := self._tensors.get(id(stand_in))) is None:
                return jax.device_put(stand_in, device)
            values = allocate(stand_in)
            if len(tensor.shape) == 1:
                values[:] = gguf.dequantize(tensor.read(), tensor.type)
            else:
                for rows in tensor.chunks():
                    QuantizedMatrix.write_rows(values, rows.start, tensor.read_rows(rows), tensor.type)
            tensor.release()
            return jax.device_put(values, device, may_alias=True)

        with ThreadPoolExecutor(min(threads, 16)) as workers:
            return jax.tree.unflatten(structure, list(workers.map(read, stand_ins)))

    def _within(self, key: str, value: Any, limit: float) -> Any:
        if not 0 < value <= limit:
            raise self.error(f"{self.architecture}.{key} must be above 0 and at most {limit}, not {value}")
        return value


def byte_count(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _zeros(stand_in: Any) -> np.ndarray:
    return np.zeros(stand_in.shape, stand_in.dtype)


def _arena(stand_ins: list[Any]) -> Callable[[Any], np.ndarray]:
    """One block of memory for all weights, in huge pages, which decode reads faster."""
    sizes = [size + -size % 64 for size in map(byte_count, stand_ins)]
    memory = mmap.mmap(-1, sum(sizes) + 2 * HUGE_PAGE, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
        memory.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(memory, np.uint8)
    starts = dict(zip(map(id, stand_ins), np.cumsum([-block.ctypes.data % HUGE_PAGE, *sizes]), strict=False))
    return lambda stand_in: np.ndarray(stand_in.shape, stand_in.dtype, block, starts[id(stand_in)])
