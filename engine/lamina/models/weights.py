"""Reads a model's weights onto its devices. A process reads only the shards that its own devices hold."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import mmap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gguf
import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from lamina.loading import Tensor
from lamina.loading.saved.weights import SavedTensor
from lamina.models.blueprint import Blueprint, Part, byte_count
from lamina.models.decoder import Decoder
from lamina.models.sharding import TENSOR, Sharding
from lamina_ops import FORMATS, QuantizedMatrix
from lamina_ops.backend import default_device

HUGE_PAGE = 2 << 20
MAX_READERS = 16


def load_weights(outline: Decoder, blueprint: Blueprint) -> Decoder:
    """The model with its weights in place of the stand-ins."""
    stand_ins, shard_tree = jax.tree.flatten(outline)
    parts, mesh = [blueprint.part_for(stand_in) for stand_in in stand_ins], blueprint.mesh
    specs = tuple(P(TENSOR) if part and part.cut else P() for part in parts)
    homes = [_homes(mesh, spec) for spec in specs]
    sizes = [byte_count(stand_in) for stand_in, shards in zip(stand_ins, homes, strict=True) for _ in shards]
    on_cpu = (default_device() if mesh is None else mesh.local_devices[0]).platform == "cpu"
    blocks = _arena(sizes) if on_cpu else itertools.repeat(None)
    spaces = [{shard: next(blocks) for shard in shards} for shards in homes]

    def load(
        stand_in: Any, part: Part | None, spec: P, shards: dict[int, list[Any]], space: Any
    ) -> jax.Array:
        arrays = []
        for shard, devices in shards.items():
            memory = np.zeros(byte_count(stand_in), np.uint8) if space[shard] is None else space[shard]
            values = memory.view(stand_in.dtype).reshape(stand_in.shape)
            if part is None:
                values[:] = stand_in
            else:
                _read(values, part, shard)
            arrays += [jax.device_put(values, device, may_alias=True) for device in devices]
        jax.block_until_ready(arrays)  # or copies would queue up, each holding its host memory
        if mesh is None:
            return arrays[0]
        shape = (len(values) * (mesh.shape[TENSOR] if spec else 1), *values.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, jax.NamedSharding(mesh, spec), arrays)

    with ThreadPoolExecutor(min(blueprint.backend.threads, MAX_READERS)) as readers:
        model = jax.tree.unflatten(
            shard_tree, list(readers.map(load, stand_ins, parts, specs, homes, spaces))
        )
    model.sharding = None if mesh is None else Sharding(mesh, specs, shard_tree)
    return model


def _homes(mesh: Mesh | None, spec: P) -> dict[int, list[Any]]:
    """This process's devices, by the shard that they hold."""
    if mesh is None:
        return {0: [default_device()]}
    homes = collections.defaultdict(list)
    for (*_, shard), device in np.ndenumerate(mesh.devices):
        if device.process_index == jax.process_index():
            homes[shard if spec else 0].append(device)
    return homes


def _read(values: np.ndarray, part: Part, shard: int) -> None:
    tensor, shares = part.tensor, [range(size) for size in part.tensor.shape]
    if part.cut:
        shares[part.cut.axis] = part.cut.shares[shard]
    rows = shares[0]
    if len(shares) == 1:
        values[: len(rows)] = gguf.dequantize(tensor.read(), tensor.type)[rows.start : rows.stop]
    elif columns := shares[1]:
        for chunk in tensor.chunks(rows):
            _read_chunk(values, chunk.start - rows.start, tensor, chunk, columns)
    tensor.release()


def _read_chunk(words: np.ndarray, first: int, tensor: Tensor, rows: range, columns: range) -> None:
    """Put these rows and columns of the tensor in a matrix's `words`, from its row `first` on."""
    block, size = gguf.GGML_QUANT_SIZES[tensor.type]

    def span(block_bytes: int) -> slice:
        return slice(columns.start // block * block_bytes, columns.stop // block * block_bytes)

    if not isinstance(tensor, SavedTensor):
        blocks = tensor.read_rows(rows)[:, span(size)]
    elif grid := tensor.repacked.get(layout_name(tensor.type)):
        repacked = grid.read(rows, span(4 * FORMATS[tensor.type.name].words)).view(np.uint32)
        tiles, lanes = np.divmod(first + np.arange(len(rows)), words.shape[-1])
        words.reshape(len(words), -1, words.shape[-1])[tiles, : repacked.shape[1], lanes] = repacked
        return
    else:
        blocks = tensor.blocks.read(rows, span(size))
    QuantizedMatrix.write_rows(words, first, np.ascontiguousarray(blocks), tensor.type)


@functools.cache
def layout_name(type: gguf.GGMLQuantizationType) -> str:
    """Changes if the meaning of a repacked block's bits does."""
    return hashlib.sha256(json.dumps(dataclasses.astuple(FORMATS[type.name])).encode()).hexdigest()[:16]


def _arena(sizes: list[int]) -> Iterator[np.ndarray]:
    """Zeroed blocks of these sizes from one stretch of huge pages, which decode reads faster."""
    memory = mmap.mmap(-1, sum(sizes) + 64 * len(sizes) + 2 * HUGE_PAGE, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
        memory.madvise(mmap.MADV_HUGEPAGE)
    stretch = np.frombuffer(memory, np.uint8)
    start = -stretch.ctypes.data % HUGE_PAGE
    for size in sizes:
        yield stretch[start : start + size]
        start += size + -size % 64
