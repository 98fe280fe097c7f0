"""The matmul on NVIDIA GPUs: what XLA does before and after the kernel."""

import functools
import math
import operator

import jax
import jax.numpy as jnp

from lamina_ops.backend import Backend
from lamina_ops.matmul import gpu_kernels, gpu_weights
from lamina_ops.matmul.gpu_tiles import Plan, Tiles, candidate_tiles, choose_tiles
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
    products = tuple(
        _product(backend, tiles or choose_tiles(backend, matrix.format, len(x)), x, matrix, live, None)
        for matrix in matrices
    )
    return products if add is None else tuple(product + add for product in products)


def grouped_matmul(backend: Backend, x: jax.Array, stack: QuantizedMatrix, offsets: jax.Array) -> jax.Array:
    """Each group's rows are moved to the start of a tile, so that a tile needs only one matrix."""
    rows, groups = len(x), len(stack.words)
    tiles = choose_tiles(backend, stack.format, min(rows, math.ceil(2 * rows / groups)))
    size = tiles.rows
    count = min(rows, (rows + groups * (size - 1)) // size)  # the most tiles that any offsets need
    moved = jnp.pad(size * jnp.cumsum((jnp.diff(offsets) + size - 1) // size), (1, 0))
    shifts = (moved - offsets)[:-1]

    def group_of(indices: jax.Array, starts: jax.Array) -> jax.Array:
        return jnp.sum(indices[:, None] >= starts[1:-1], axis=1, dtype=jnp.int32)

    choices, indices = group_of(size * jnp.arange(count), moved), jnp.arange(rows)
    spread = x.take(jnp.arange(count * size) - shifts[choices].repeat(size), axis=0, mode="clip")
    products = _product(backend, tiles, spread, stack, moved[-1], choices)
    products = products.take(indices + shifts[group_of(indices, offsets)], axis=0, mode="clip")
    return jnp.where(((indices >= offsets[0]) & (indices < offsets[-1]))[:, None], products, 0)


@functools.partial(jax.jit, static_argnums=(0, 1))  # so that layers of one shape are traced and lowered once
def _product(
    backend: Backend,
    tiles: Tiles,
    x: jax.Array,
    matrix: QuantizedMatrix,
    live: jax.Array,
    choices: jax.Array | None,
) -> jax.Array:
    if not len(x):
        return jnp.zeros((0, matrix.shape[0]), jnp.float32)
    plan = Plan(tiles, matrix.format, *matrix.words.shape[-4:-2])
    halves, scales = _to_halves(jnp.pad(x, ((0, -len(x) % tiles.rows), (0, matrix.padding[1]))), matrix.format)
    parts = gpu_kernels.products(backend, plan, halves, scales, matrix.words, live, choices)
    return functools.reduce(operator.add, parts[:, : len(x), : matrix.shape[0]])  # in order, unlike `sum`


def _to_halves(x: jax.Array, format: Format) -> tuple[jax.Array, jax.Array]:
    """Each row over a power of two that puts its peak just under 2**15, inside float16's range."""
    exponents = jnp.maximum((jnp.abs(x).max(axis=1).view(jnp.int32) >> 23 & 255) - 14, 1)  # with their bias
    scales, inverses = ((biased << 23).view(jnp.float32) for biased in (exponents, 254 - exponents))
    halves = (x * inverses[:, None]).astype(gpu_weights.operand_type(format))
    return gpu_weights.in_operand_order(halves, format), scales
