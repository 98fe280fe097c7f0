"""Zeros that take neither time nor memory until they are written."""

import ctypes
import functools
import mmap
import sys
from typing import Any

import jax
import jax.numpy as jnp

from lamina_ops.native.launch import Cpu, Output

FEWEST_BYTES = 1 << 20


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _allocate(cpu: Cpu, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return cpu.launch([], [Output(shape, dtype)])[0]  # `lax.empty` would fill it


def untouched_zeros(cpu: Cpu | None, like: jax.ShapeDtypeStruct) -> jax.Array:
    """XLA donates only memory that it allocated, so this has Linux put blank pages in such memory's place."""
    size = like.size * like.dtype.itemsize
    if cpu and sys.platform == "linux" and size >= FEWEST_BYTES:
        array = _allocate(cpu, like.shape, like.dtype).block_until_ready()
        start = array.unsafe_buffer_pointer()
        head, tail = -start % mmap.PAGESIZE, (start + size) % mmap.PAGESIZE
        whole_pages = ctypes.c_void_p(start + head), ctypes.c_size_t(size - head - tail)
        if ctypes.CDLL(None).madvise(*whole_pages, mmap.MADV_DONTNEED) == 0:
            ctypes.memset(start, 0, head)
            ctypes.memset(start + size - tail, 0, tail)
            return array
    return jnp.zeros(like.shape, like.dtype)
