import dataclasses

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lamina_ops as ops
from blocks import TYPES, Type, random_blocks
from lamina_ops.quant.seeded import seeded_matrix

IMPLEMENTATIONS = ops.implementations()
KERNELS = [name for name in IMPLEMENTATIONS if name != "xla"]
# One of each kind of arithmetic. The other types run on the other instruction sets under the mark `slow`.
USUAL = [Type.F16, Type.Q4_0, Type.Q8_0, Type.Q4_K, Type.Q6_K, Type.IQ4_NL]


def every_type(quick, implementations=IMPLEMENTATIONS):
    return [
        pytest.param(
            type, name, id=f"{type.name}-{name}", marks=[] if quick(type, name) else pytest.mark.slow
        )
        for type in TYPES
        for name in implementations
    ]


def problem(type, rows=70, columns=768, tokens=21, fill=None):
    raw = random_blocks(type, rows, columns, fill=fill)
    x = np.random.default_rng(1).standard_normal((tokens, columns), np.float32)
    return x, ops.QuantizedMatrix.from_gguf(raw, type), gguf.dequantize(raw, type).astype(np.float64)


def rounded(x, type):
    """As llama.cpp rounds activations: to int8, with a scale for each of the type's blocks."""
    block = gguf.GGML_QUANT_SIZES[type][0]
    if block == 1:
        return x
    spans = x.reshape(len(x), -1, 256 if block == 256 else 32)
    peak = np.abs(spans).max(axis=-1, keepdims=True)
    return (np.rint(spans * (np.float32(127) / peak)) * (peak / 127)).reshape(x.shape)


def assert_product(result, x, dense):
    """Within float32's rounding of the sum of the terms' sizes."""
    assert np.all(np.abs(result - x @ dense.T) <= 2e-6 * (np.abs(x) @ np.abs(dense).T))


@pytest.mark.parametrize(
    ("type", "name"), every_type(lambda type, name: name == IMPLEMENTATIONS[0] or type in USUAL)
)
def test_fast_precision(type, name):
    backend = ops.Backend.choose(name)
    x, matrix, dense = problem(type)
    result = np.asarray(ops.matmul(x, matrix, backend))
    assert_product(result, x if name == "xla" else rounded(x, type), dense)
    np.testing.assert_array_equal(ops.matmul(x[20:], matrix, backend), result[20:])


@pytest.mark.parametrize(
    ("type", "name"), every_type(lambda type, name: name == IMPLEMENTATIONS[0] and type in USUAL)
)
def test_exact_precision(type, name):
    x, matrix, dense = problem(type)
    assert_product(np.asarray(ops.matmul(x, matrix, ops.Backend.choose(name, "exact"))), x, dense)


@pytest.mark.parametrize(("type", "name"), every_type(lambda type, name: type in USUAL, KERNELS))
def test_extreme_codes_do_not_saturate(type, name):
    for fill in (0x00, 0x7F, 0x80, 0xFF):
        x, matrix, dense = problem(type, fill=fill)
        x = np.sign(x)
        x[0], x[1] = 1, -1
        assert_product(np.asarray(ops.matmul(x, matrix, ops.Backend.choose(name))), x, dense)


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize("type", [Type.F16, Type.Q5_1, Type.Q4_K], ids=lambda type: type.name)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(type, name):
    x, matrix, _ = problem(type, rows=200, columns=1280, tokens=300)
    whole = np.asarray(ops.matmul(x, matrix, ops.Backend.choose(name, threads=1)))
    for count, threads in [(1, 2), (2, 3), (7, 2), (33, 5), (299, 3)]:
        some = ops.matmul(x[-count:], matrix, ops.Backend.choose(name, threads=threads))
        np.testing.assert_array_equal(some, whole[-count:])


@pytest.mark.parametrize(
    ("type", "rows", "columns"),
    [
        (Type.F32, 1, 1),
        (Type.BF16, 17, 101),
        (Type.Q8_0, 1, 32),
        (Type.Q4_0, 49, 1120),
        (Type.MXFP4, 33, 160),
    ],
)
def test_any_shape(type, rows, columns):
    x, matrix, dense = problem(type, rows, columns, tokens=9)
    x = rounded(x, type)
    assert_product(np.asarray(ops.matmul(x, matrix, ops.Backend.choose())), x, dense)


@pytest.mark.parametrize(("type", "name"), every_type(lambda type, name: type == Type.Q6_K, KERNELS))
def test_every_live_count_of_a_bucket(type, name):
    (x, matrix, _), backend = problem(type, tokens=16), ops.Backend.choose(name)
    whole = np.asarray(ops.matmul(x, matrix, backend))
    for size in 4, 8, 16:
        for live in range(1, size + 1):
            some = ops.matmul(x[:size], matrix, backend, live=np.int32(live))
            np.testing.assert_array_equal(np.asarray(some)[:live], whole[:live])


def test_no_rows():
    x, matrix, _ = problem(Type.Q8_0, tokens=0)
    assert ops.matmul(x, matrix, ops.Backend.choose()).shape == (0, 70)


def test_several_matrices_an_addend_and_a_live_count():
    backend, matrices = ops.Backend.choose(), [problem(type)[1] for type in (Type.Q4_K, Type.Q6_K, Type.F16)]
    x, _, _ = problem(Type.F16)
    apart = [np.asarray(ops.matmul(x, matrix, backend)) for matrix in matrices]
    for together, alone in zip(ops.matmuls(x, matrices, backend, live=jnp.int32(10)), apart, strict=True):
        np.testing.assert_array_equal(together[:10], alone[:10])
    np.testing.assert_array_equal(ops.matmul(x, matrices[0], backend, add=apart[1]), apart[0] + apart[1])


def test_zeros_stay_zero_and_nan_stays_in_its_row():
    x, matrix, _ = problem(Type.Q8_0)
    x[0], x[1, 5], x[2, 700] = 0, np.nan, np.inf
    result = np.asarray(ops.matmul(x, matrix, ops.Backend.choose()))
    assert not result[0].any() and not np.isfinite(result[1:3]).any() and np.isfinite(result[3:]).all()


def test_the_wrong_width_is_refused():
    x, matrix, _ = problem(Type.Q8_0)
    with pytest.raises(ValueError, match="cannot multiply"):
        ops.matmul(x[:, :-32], matrix, ops.Backend.choose())


@pytest.mark.parametrize("name", [IMPLEMENTATIONS[0], "xla"])
def test_gradients_are_those_of_the_unrounded_product(name):
    x, matrix, dense = problem(Type.Q4_K)
    add = cotangent = np.random.default_rng(2).standard_normal((21, 70), np.float32)
    backend = ops.Backend.choose(name)
    of_x, of_add = jax.grad(lambda *a: jnp.vdot(ops.matmul(a[0], matrix, backend, a[1]), cotangent), (0, 1))(
        x, add
    )
    assert_product(np.asarray(of_x), cotangent, dense.T)
    np.testing.assert_array_equal(of_add, cotangent)


@pytest.mark.parametrize("name", [IMPLEMENTATIONS[0], "xla"])
def test_vmap_over_inputs_and_over_weights(name):
    x, matrix, dense = problem(Type.Q8_0)
    backend = ops.Backend.choose(name)
    whole = np.asarray(ops.matmul(x, matrix, backend))

    def multiply(x, matrix=matrix):
        return ops.matmul(x, matrix, backend)

    np.testing.assert_array_equal(jax.vmap(multiply)(x.reshape(3, 7, -1)), whole.reshape(3, 7, -1))
    twice = jax.vmap(jax.vmap(multiply))(x.reshape(3, 7, 1, -1))
    np.testing.assert_array_equal(twice, whole.reshape(3, 7, 1, -1))
    stack = dataclasses.replace(matrix, words=jnp.stack([matrix.words, 0 * matrix.words]))
    np.testing.assert_array_equal(jax.vmap(multiply, (None, 0))(x, stack), [whole, 0 * whole])
    gradients = jax.vmap(jax.grad(lambda x: multiply(x).sum()))(x.reshape(3, 7, -1))
    assert_product(np.asarray(gradients).reshape(21, -1), np.ones((21, 70)), dense.T)


def test_grouped_rows_meet_their_own_matrices():
    raws = [random_blocks(Type.Q4_K, 40, 256, seed) for seed in range(4)]
    stack = jax.tree.map(
        lambda *x: jnp.stack(x), *(ops.QuantizedMatrix.from_gguf(raw, Type.Q4_K) for raw in raws)
    )
    x, _, _ = problem(Type.F16, columns=256)
    backend = ops.Backend.choose()
    result = np.asarray(ops.grouped_matmul(x, stack, np.array([3, 0, 10, 5]), backend))
    x = rounded(x, Type.Q4_K) if backend.cpu else x
    for rows, raw in zip([slice(3), slice(3, 13), slice(13, 18)], raws[:1] + raws[2:], strict=True):
        assert_product(result[rows], x[rows], gguf.dequantize(raw, Type.Q4_K).astype(float))
    assert not result[18:].any()


@pytest.mark.slow
@pytest.mark.parametrize("format", ops.FORMATS.values(), ids=ops.FORMATS)
def test_a_seeded_matrix_keeps_activations_about_their_size(format):
    dense = jax.jit(ops.QuantizedMatrix.dequantize)(seeded_matrix(format, 16, 2048, ops.Backend(), 0))
    assert 0.2 < np.sqrt(np.square(dense).sum(axis=1).mean()) < 5
