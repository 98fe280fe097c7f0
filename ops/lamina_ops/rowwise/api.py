"""Ops that work on each row apart, in float32, with the same bits however many rows there are."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lamina_ops.backend import Backend
from lamina_ops.dispatch import dispatch, live_or_all
from lamina_ops.rowwise import cpu, xla


def _run(
    backend: Backend, reference: Callable[..., Any], kernel: Callable[..., Any], live: Any, *arrays: Any
) -> Any:
    def plain(live: jax.Array, *arrays: Any) -> Any:
        return reference(*arrays)

    form = functools.partial(kernel, backend.cpu) if backend.cpu else plain
    return dispatch(form, plain, live_or_all(live, len(jax.tree.leaves(arrays)[0])), *arrays)


def _floats(array: jax.Array, *shape: int) -> jax.Array:
    """Kernels trust their shapes, so each operand is given the one that they expect, or refused."""
    return jnp.broadcast_to(array.astype(jnp.float32), shape)


@functools.partial(jax.jit, static_argnames=("epsilon", "backend"))
def rms_norm(
    x: Float[Array, "rows width"],
    weight: Float[Array, " width"],
    epsilon: float,
    backend: Backend,
    live: Int[Array, ""] | None = None,
) -> Float[Array, "rows width"]:
    rows, width = x.shape
    reference, kernel = (functools.partial(form.rms_norm, epsilon=epsilon) for form in (xla, cpu))
    return _run(backend, reference, kernel, live, _floats(x, rows, width), _floats(weight, width))


@functools.partial(jax.jit, static_argnames="backend")
def swiglu(
    gate: Float[Array, "rows width"],
    up: Float[Array, "rows width"],
    backend: Backend,
    live: Int[Array, ""] | None = None,
) -> Float[Array, "rows width"]:
    """`silu(gate) * up`."""
    rows, width = gate.shape
    return _run(backend, xla.swiglu, cpu.swiglu, live, _floats(gate, rows, width), _floats(up, rows, width))


@functools.partial(jax.jit, static_argnames="backend")
def rotate(
    xs: tuple[Float[Array, "rows _ size"], ...],
    cos: Float[Array, "rows size"],
    sin: Float[Array, "rows size"],
    backend: Backend,
    live: Int[Array, ""] | None = None,
) -> tuple[Float[Array, "rows _ size"], ...]:
    """`x * cos + partner * sin` for each head of each array. Dimensions 0 and 1 are partners, and so on."""
    rows, size = cos.shape
    xs = tuple(_floats(x, rows, x.shape[1], size) for x in xs)
    return _run(backend, xla.rotate, cpu.rotate, live, xs, _floats(cos, rows, size), _floats(sin, rows, size))


@functools.partial(jax.jit, static_argnames="backend")
def softmax_summary(
    logits: Float[Array, "rows width"], backend: Backend, live: Int[Array, ""] | None = None
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """Each row's first largest entry, and its log-sum-exp, which is NaN if the row holds NaN or +inf."""
    rows, width = logits.shape
    return _run(backend, xla.softmax_summary, cpu.softmax_summary, live, _floats(logits, rows, width))
