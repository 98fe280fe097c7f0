"""How fast the device reads its memory, which is what bounds decoding."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

from lamina_ops.backend import Backend
from lamina_ops.native.code import I32, LANES, Code, Pointer, Value
from lamina_ops.native.launch import Input, Job, Output, Size

TASKS = 1024


def _read(code: Code, task: Value, *, words: Pointer, out: Pointer, count: Value) -> None:
    total = code.variable(code.full(0, I32))
    for at in code.range(task * count, (task + 1) * count, LANES):
        (words + at + 1024).prefetch()
        total.value += words.load(at)
    out[task] = total.value.sum()


@functools.partial(jax.jit, static_argnames="backend")
def _sum_rows(words: jax.Array, backend: Backend) -> jax.Array:
    if backend.cpu is None:
        return jnp.sum(words, axis=1)
    out = Output(words.shape[:1], np.int32)
    job = Job(_read, len(words), words=Input(words), out=out, count=Size(words.shape[1]))
    return backend.cpu.launch([[job]], [out])[0]


class BandwidthMeter:
    """Holds `size` bytes, which should be several times the device's caches."""

    def __init__(self, backend: Backend, size: int = 1 << 30) -> None:
        spare = np.ones(size // 4 + LANES, np.int32)  # NumPy asks for huge pages, as the weights do
        words = spare[-spare.ctypes.data % 64 // 4 :][: size // 4].reshape(TASKS, -1)
        self._words, self._backend = jax.device_put(words, may_alias=True), backend
        self.measure(1)

    def measure(self, repeats: int = 5) -> float:
        """The best rate, in bytes a second."""
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            _sum_rows(self._words, self._backend).block_until_ready()
            seconds.append(time.perf_counter() - start)
        return self._words.nbytes / min(seconds)
