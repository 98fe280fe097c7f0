import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lamina_ops as ops

pytestmark = pytest.mark.parametrize("name", ops.implementations())

LENGTHS = [150, 1, 70]
PAGE_TABLE = np.random.default_rng(0).permutation(40)[:30].reshape(3, 10).astype(np.int32)
SCALE = 0.3


def sequences(heads=6, kv_heads=2, key_size=32, value_size=32):
    random = np.random.default_rng(1)
    shapes = [(heads, key_size), (kv_heads, key_size), (kv_heads, value_size)]
    return [[random.standard_normal((n, *shape), np.float32) for shape in shapes] for n in LENGTHS]


def by_definition(q, k, v, window=None, xp=np):
    k, v = (x.repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    age = np.arange(len(q))[:, None] - np.arange(len(q))
    scores = xp.where(
        (age >= 0) & (age < (window or len(q))), SCALE * xp.einsum("thd,shd->hts", q, k), -np.inf
    )
    weights = xp.exp(scores - scores.max(-1, keepdims=True))
    return xp.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), v)


def stale_pages(data, dtype):
    _, k, v = data[0]
    pages = ops.KeyValuePages.empty(40, *k.shape[1:], v.shape[-1], dtype)
    return jax.tree.map(lambda array: array + np.nan, pages)


def attend(data, steps, backend, size, dtype=jnp.float32, window=None):
    """Run steps, each a list of (sequence, slot) padded to `size`, and return every sequence's results."""
    pages, results = stale_pages(data, dtype), {}
    for rows in steps:
        padded = rows + rows[:1] * (size - len(rows))
        q, k, v = (np.stack([data[sequence][part][slot] for sequence, slot in padded]) for part in range(3))
        k[len(rows) :] = np.nan  # padding must not be written
        placement = ops.Placement(*np.array(padded, np.int32).T, PAGE_TABLE)
        out, pages = ops.paged_attention(q, k, v, pages, placement, backend, SCALE, window, len(rows))
        results |= dict(zip(rows, np.asarray(out), strict=False))
    return [np.stack([results[index, slot] for slot in range(n)]) for index, n in enumerate(LENGTHS)]


ALL_ROWS = [(index, slot) for index, length in enumerate(LENGTHS) for slot in range(length)]


@pytest.mark.parametrize(
    ("shape", "window"),
    [((6, 2, 32, 32), None), ((7, 1, 128, 80), 20), ((2, 2, 10, 6), 100)],
    ids=["grouped", "wide", "narrow"],
)
def test_matches_the_definition(name, shape, window):
    data = sequences(*shape)
    results = attend(data, [ALL_ROWS], ops.Backend.choose(name), 256, window=window)
    for result, (q, k, v) in zip(results, data, strict=True):
        np.testing.assert_allclose(result, by_definition(q.astype(float), k, v, window), atol=1e-5)


@pytest.mark.parametrize("window", [None, 37])
def test_same_bits_in_prefill_chunks_and_decode(name, window):
    data, by_slot = sequences(), sorted(ALL_ROWS, key=lambda row: row[1])
    whole = attend(data, [ALL_ROWS], ops.Backend.choose(name, threads=1), 256, jnp.float16, window)
    for rows, count, size in [(ALL_ROWS, 13, 16), (by_slot, 2, 2)]:
        steps = [rows[start : start + count] for start in range(0, len(rows), count)]
        parts = attend(data, steps, ops.Backend.choose(name, threads=3), size, jnp.float16, window)
        for part, expected in zip(parts, whole, strict=True):
            np.testing.assert_array_equal(part, expected)
    q, k, v = data[0]
    stored = (x.astype(np.float16).astype(float) for x in (k, v))
    np.testing.assert_allclose(whole[0], by_definition(q, *stored, window), atol=1e-5)


def test_rows_outside_the_table_write_nothing(name):
    q, k, v = (x[:6] for x in sequences()[0])
    pages = ops.KeyValuePages.empty(40, 2, 32, 32, jnp.float32)
    rows = np.array([(-1, 0), (3, 0), (2**31 - 1, 0), (0, -1), (0, 160), (0, 2**31 - 1)], np.int32)
    placement = ops.Placement(*rows.T, PAGE_TABLE)
    _, after = ops.paged_attention(q, k, v, pages, placement, ops.Backend.choose(name), SCALE)
    assert not after.keys.any() and not after.values.any()


def test_pages_of_another_shape_are_refused(name):
    q, k, v = sequences()[1]
    pages, placement = (
        ops.KeyValuePages.empty(40, 2, 16, 32, jnp.float32),
        ops.Placement(*np.zeros((2, 1)), PAGE_TABLE),
    )
    with pytest.raises(ValueError, match="do not fit"):
        ops.paged_attention(q, k, v, pages, placement, ops.Backend.choose(name), SCALE)


def test_grad_and_vmap(name):
    data, backend = sequences(), ops.Backend.choose(name)
    placement = ops.Placement(np.zeros(70, np.int32), np.arange(70, dtype=np.int32), PAGE_TABLE)

    def paged(q, k, v):
        pages = ops.KeyValuePages.empty(40, 2, 32, 32, jnp.float32)
        return ops.paged_attention(q, k, v, pages, placement, backend, SCALE, 50)[0]

    def gradients(function):
        return jax.jit(jax.grad(lambda qkv: jnp.sin(function(*qkv)).sum()))(data[2])

    expected = gradients(lambda *qkv: by_definition(*qkv, 50, jnp))
    for function in (paged, lambda *qkv: ops.causal_attention(*qkv, backend, SCALE, 50)):
        for gradient, wanted in zip(gradients(function), expected, strict=True):
            np.testing.assert_allclose(gradient, wanted, atol=2e-5)
        mapped = jax.jit(jax.vmap(function))(*(np.stack([x, -x]) for x in data[2]))
        np.testing.assert_allclose(mapped[1], by_definition(*(-x for x in data[2]), 50), atol=1e-5)
