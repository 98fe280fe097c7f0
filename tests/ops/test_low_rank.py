import jax
import numpy as np
import pytest

import lamina_ops as ops

pytestmark = pytest.mark.parametrize("backend", [*map(ops.Backend.choose, ops.implementations())], ids=str)


def arrays(rows=70, columns=100, outputs=37):
    random = np.random.default_rng(0)
    shapes = (rows, columns), (rows, outputs), (rows, 3), (3, 8, columns), (3, 8, outputs)
    x, y, scales, first, second = (random.standard_normal(shape, np.float32) for shape in shapes)
    scales[::2, 1], scales[1] = 0, 0
    return x, y, scales, first, second


def update(backend, x, y, scales, first, second):
    return ops.expand(y, ops.shrink(x, first, scales, backend), second, scales, backend)


def defined(xp, x, y, scales, first, second):
    return y + xp.einsum("tk,grk,tg,grn->tn", x, first, scales, second)


def test_values(backend):
    expected = defined(np, *(array.astype(float) for array in arrays()))
    np.testing.assert_allclose(update(backend, *arrays()), expected, atol=2e-4, rtol=0)


def test_a_row_ignores_other_rows_and_the_groups_that_it_does_not_use(backend):
    x, y, scales, first, second = arrays()
    first[1, 0, 0] = second[1, 0, 0] = np.nan
    together = np.asarray(update(backend, x, y, scales, first, second))
    alone = update(backend, x[68:69], y[68:69], scales[68:69, ::2], first[::2], second[::2])
    assert np.isfinite(alone).all()
    np.testing.assert_array_equal(alone, together[68:69])
    np.testing.assert_array_equal(together[1], y[1])


def test_gradients(backend):
    x, y, scales, *factors = arrays(5, 9, 4)

    def gradients(function, first):
        return jax.jit(jax.grad(lambda given: (function(first, *given) ** 2).mean()))(
            (x, y, scales + 1, *factors)
        )

    for ours, plain in zip(gradients(update, backend), gradients(defined, jax.numpy), strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-3, rtol=1e-4)
