"""The matmul on NVIDIA GPUs: what XLA does before and after the kernel."""

import dataclasses
import functools
import math
import operator

import jax
import jax.numpy as jnp

from lamina_ops.backend import Backend
from lamina_ops.matmul import gpu_kernels, gpu_weights
from lamina_ops.matmul.gpu_tiles import Tiles, candidate_tiles, choose_tiles, fit
from lamina_ops.quant.formats import Format
from lamina_ops.quant.matrix import QuantizedMatrix

__all__ = ["Tiles", "candidate_tiles", "choose_tiles", "grouped_matmul", "matmul", "supports"]


def supports(backend: Backend, format: Format) -> bool:
    return gpu_weights.can_expand(format)


def matmul(
    backend: Backend,
    live: jax.Array,
    x: jax.Array,
    matrices: tuple[QuantizedMatrix, ...],
    add: jax.Array | None,
    tiles: Tiles | None = None,
) -> tuple[jax.Array, ...]:
    if len({_operand(matrix) for matrix in matrices}) > 1:
        return tuple(matmul(backend, live, x, (matrix,), add, tiles)[0] for matrix in matrices)
    tiles = tiles or choose_tiles(backend, matrices[0].format, len(x))
    products = _products(backend, tiles, x, matrices, live, None)
    return products if add is None else tuple(product + add for product in products)


def grouped_matmul(backend: Backend, x: jax.Array, stack: QuantizedMatrix, offsets: jax.Array) -> jax.Array:
    """Each group's rows are moved to the start of a tile, so that a tile needs only one matrix."""
    rows, groups = len(x), len(stack.words)
    tiles = choose_tiles(backend, stack.format, min(rows, math.ceil(2 * rows / groups)))
    size = tiles.rows
    count = min(rows, (rows + groups * (size - 1)) // size)  # the most tiles that any offsets need
    tiles = dataclasses.replace(tiles, apart=count * stack.words.shape[1] < tiles.blocks)
    moved = jnp.pad(size * jnp.cumsum((jnp.diff(offsets) + size - 1) // size), (1, 0))
    shifts = (moved - offsets)[:-1]

    def group_of(indices: jax.Array, starts: jax.Array) -> jax.Array:
        return jnp.sum(indices[:, None] >= starts[1:-1], axis=1, dtype=jnp.int32)

    choices, indices = group_of(size * jnp.arange(count), moved), jnp.arange(rows)
    spread = x.take(jnp.arange(count * size) - shifts[choices].repeat(size), axis=0, mode="clip")
    (products,) = _products(backend, tiles, spread, (stack,), moved[-1], choices)
    products = products.take(indices + shifts[group_of(indices, offsets)], axis=0, mode="clip")
    return jnp.where(((indices >= offsets[0]) & (indices < offsets[-1]))[:, None], products, 0)


def _operand(matrix: QuantizedMatrix) -> tuple[object, ...]:
    """What matrices must have in common to share a rounded x, and so a launch."""
    return gpu_weights.operand_type(matrix.format), matrix.format.codes is None, matrix.padding[1]


@functools.partial(jax.jit, static_argnums=(0, 1))  # so that layers of one shape are traced and lowered once
def _products(
    backend: Backend,
    tiles: Tiles,
    x: jax.Array,
    matrices: tuple[QuantizedMatrix, ...],
    live: jax.Array,
    choices: jax.Array | None,
) -> tuple[jax.Array, ...]:
    if not len(x):
        return tuple(jnp.zeros((0, matrix.shape[0]), jnp.float32) for matrix in matrices)
    padded = jnp.pad(x, ((0, -len(x) % tiles.rows), (0, matrices[0].padding[1])))
    words = [matrix.words for matrix in matrices]
    products = gpu_kernels.products(backend, fit(tiles, matrices), padded, words, live, choices)
    return tuple(
        functools.reduce(operator.add, parts[:, : len(x), : matrix.shape[0]])  # in order, unlike `sum`
        for parts, matrix in zip(products, matrices, strict=True)
    )
