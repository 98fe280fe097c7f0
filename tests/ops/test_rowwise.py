import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lamina_ops as ops

pytestmark = pytest.mark.parametrize("backend", [*map(ops.Backend.choose, ops.implementations())], ids=str)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check(function, expected, *rows, **tolerance):
    """Right, and with the same bits for a row alone."""
    result = np.asarray(function(*rows))
    np.testing.assert_allclose(result, expected, **tolerance)
    np.testing.assert_array_equal(function(*(x[-1:] for x in rows)), result[-1:])


@pytest.mark.parametrize("width", [5, 576])
def test_rms_norm(backend, width):
    x, weight = normal(33, width) * np.float32(1e5), normal(width, seed=1)
    x[0] = 0
    expected = x / np.sqrt(np.mean(x.astype(float) ** 2, axis=1, keepdims=True) + 1e-5) * weight
    check(lambda x: ops.rms_norm(x, weight, 1e-5, backend), expected, x, rtol=1e-6)


def test_swiglu(backend):
    gate, up = 5 * normal(33, 100), normal(33, 100, seed=1)
    gate[0, :4] = [-1e4, -90, 90, 1e4]
    expected = gate * np.exp(-np.logaddexp(0, -gate.astype(float))) * up
    check(lambda *x: ops.swiglu(*x, backend), expected, gate, up, rtol=3e-6, atol=1e-30)


@pytest.mark.parametrize("size", [6, 64])
def test_rotate(backend, size):
    x, angles = normal(33, 3, size), normal(33, size // 2, seed=1)
    expected = (x.view(np.complex64) * np.exp(1j * angles)[:, None]).view(np.float32)
    signed = np.stack([-angles, angles], axis=-1).reshape(33, size)
    check(
        lambda x, *t: ops.rotate((x,), *t, backend)[0], expected, x, np.cos(signed), np.sin(signed), atol=1e-6
    )


def test_softmax_summary(backend):
    logits = 4 * normal(9, 5003)
    logits[0, [70, 3, 4999]], logits[1, :4000] = 50, -np.inf
    check(lambda x: ops.softmax_summary(x, backend)[0], logits.argmax(axis=1), logits)
    expected = np.logaddexp.reduce(logits.astype(float), axis=1)
    check(lambda x: ops.softmax_summary(x, backend)[1], expected, logits, rtol=1e-6)
    logits[0, 4000], logits[1, 9], logits[2] = np.nan, np.inf, -np.inf
    assert list(np.isnan(ops.softmax_summary(logits, backend)[1])) == [True] * 3 + [False] * 6


def test_grad_and_vmap(backend):
    def tuned(x):
        return ops.softmax_summary(ops.swiglu(ops.rms_norm(x, x[0], 1e-5, backend), x, backend), backend)[
            1
        ].sum()

    def plain(x):
        normed = x / jnp.sqrt(jnp.mean(x**2, axis=1, keepdims=True) + 1e-5) * x[0]
        return jax.nn.logsumexp(jax.nn.silu(normed) * x, axis=1).sum()

    results = (jax.jit(jax.vmap(jax.value_and_grad(f)))(normal(2, 3, 40)) for f in (tuned, plain))
    for result, expected in zip(*results, strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
