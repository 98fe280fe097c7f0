"""How each type of cache rounds, and that every back end stores the same."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lamina_ops as ops
from lamina_ops.attention.encoding import ENCODINGS
from lamina_ops.attention.hadamard import hadamard
from lamina_ops.native import compiler, pool
from lamina_ops.native.instructions import INSTRUCTION_SETS

Q8, Q4, BF16 = ops.Encoding("q8_0", rotated=True), ops.Encoding("q4_0"), ops.Encoding("bf16")
PAIRS = list(zip(ENCODINGS[::2], ENCODINGS[::-2], strict=True))  # each type plain, and each rotated
KERNELS = ops.implementations()[:-1]


def bits(tree):
    return jax.tree.map(lambda x: np.asarray(x).tobytes(), tree)


def awkward_vectors(size):
    """Over many magnitudes, with zeros, peaks of both signs, and ties for every type to round."""
    x = np.random.default_rng(0).standard_normal((32, 2, size), np.float32)
    x *= np.logspace(-6, 3, 32, dtype=np.float32)[:, None, None]
    x[0], x[1], x[2] = 0, np.arange(size) % 33 / 2 - 8, 1 + np.arange(size) / 256
    x[3] = np.where(np.arange(size) % 32, np.arange(size) % 64 - 20.5, 127)
    return x


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def attend(x, backend, keys, values):
    pages = ops.KeyValuePages.empty(2, 2, x.shape[-1], x.shape[-1], backend, keys, values)
    placement = ops.Placement(jnp.zeros(len(x)), jnp.arange(len(x)), jnp.array([[0, 1]]))
    return ops.paged_attention(x, x, x, pages, placement, backend, 1.0)


@pytest.mark.parametrize("blocks", [[1], [128], [64, 16], [8, 2, 1]], ids=str)
def test_the_rotation_is_sylvesters_matrix(blocks):
    expected = np.zeros((sum(blocks), sum(blocks)))
    for n, end in zip(blocks, np.cumsum(blocks), strict=True):
        signs = [[(-1) ** (i & j).bit_count() for j in range(n)] for i in range(n)]
        expected[end - n : end, end - n : end] = np.divide(signs, n**0.5)
    np.testing.assert_allclose(jax.jit(hadamard)(np.eye(sum(blocks), dtype=np.float32)), expected, atol=1e-7)


@pytest.mark.skipif(not KERNELS, reason="this CPU has no kernels")
@pytest.mark.parametrize(
    ("name", "size", "keys", "values"),
    [
        *((name, 75, *pair) for name in KERNELS[:1] for pair in [(Q8, Q4), (Q4, BF16)]),
        *(pytest.param(name, 80, *pair, marks=pytest.mark.slow) for name in KERNELS for pair in PAIRS),
    ],
)
def test_the_kernel_writes_the_references_bits(name, size, keys, values):
    x, backend = awkward_vectors(size), ops.Backend.choose(name)
    _, pages = attend(x, backend, keys, values)
    for written in pages.keys, pages.values:
        expected = jax.jit(lambda empty: jax.tree.map(jnp.zeros_like, empty).write(np.arange(32), x))(written)
        assert bits(written) == bits(expected)

    x[-1, 0, 40] = np.nan  # must not be rounded to a number
    _, pages = attend(x, backend, keys, values)
    for written in pages.keys, pages.values:
        assert np.isnan(jax.jit(lambda filled: filled.read(np.array(1)))(written)[0, -1, 40])


@pytest.mark.parametrize(
    "encoding",
    [Q4, *(pytest.param(e, marks=pytest.mark.slow) for e in ENCODINGS)],
    ids=lambda e: e.name,
)
def test_what_is_taken_is_the_same_on_every_back_end(encoding):
    x, slots = awkward_vectors(300)[:5], np.array([17, 3, 130, -1, 1 << 20])

    @jax.jit
    def through_each(x):
        taken = [encoding.encode(x)]
        for name in "avx2", "tpu", "gpu-mma", "xla":
            pages = ops.KeyValuePages.empty(9, 2, 300, 300, ops.Backend(name), encoding)
            taken.append(pages.keys.put(slots, taken[-1]).take(slots))
        return taken

    first, *others = jax.device_get(through_each(x))
    expected = {name: np.concatenate([part[:3], np.zeros_like(part[3:])]) for name, part in first.items()}
    assert bits(others) == [bits(expected)] * 4


@pytest.mark.slow
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_every_type_compiles_for_every_instruction_set(name, monkeypatch):
    sizes = []

    def compile_only(kernel, generate, isa):
        sizes.append(len(compiler.target_machine(isa).emit_object(compiler.optimize(generate(), isa))))
        return 0

    monkeypatch.setattr(pool, "register", compile_only)
    monkeypatch.setattr(pool, "start_threads", lambda count: None)
    for encoding in Q8, Q4, BF16:  # no other test has this count of threads, so none shares these traces
        attend.eval_shape(awkward_vectors(80), ops.Backend(name, threads=78), encoding, encoding)
    assert len(sizes) == 6 and all(sizes)
