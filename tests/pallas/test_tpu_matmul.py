import dataclasses
import functools

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lamina_ops as ops
from blocks import TYPES, Type, random_blocks
from lamina_ops.matmul import tpu
from lamina_ops.matmul.api import grouped_matmul, matmul_implementation
from lamina_ops.pallas_tpu import VMEM_BUDGET
from lamina_ops.quant.formats import FORMATS
from lamina_ops.quant.seeded import seeded_matrix
from lowering import lower

pytestmark = pytest.mark.pallas
INTERPRETED, LOWERED = ops.Backend("tpu", interpret=True), ops.Backend("tpu")


@pytest.fixture(autouse=True)
def no_races(capfd):
    yield
    assert "RACE DETECTED" not in capfd.readouterr().out


def rounded(values):
    return np.asarray(values).astype(jnp.bfloat16).astype(float)


def random_matrix(type, rows, columns, seed=0):
    raw = random_blocks(type, rows, columns, seed)
    matrix = ops.QuantizedMatrix.from_gguf(raw, type, INTERPRETED)
    assert matmul_implementation(matrix, INTERPRETED) == "tpu"
    return matrix, gguf.dequantize(raw, type)


def random_rows(*shape):
    return np.random.default_rng(99).standard_normal(shape, np.float32)  # a seed that no weights have


def assert_product(result, x, weights, add=0):
    """Products of bfloat16 are exact, so only the float32 sum errs: by a random rounding for each term."""
    x, weights = rounded(x), rounded(weights).T
    assert result.shape == (len(x), weights.shape[1])
    bound = 2**-24 * np.sqrt(len(weights) + 1) * (abs(x) @ abs(weights) + abs(add))
    assert np.all(abs(np.asarray(result) - (x @ weights + add)) <= bound)


@pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)
def test_each_weight_is_the_gguf_packages_rounded_once(type):
    matrix, weights = random_matrix(type, 20, 512)
    result = ops.matmul(np.eye(512, dtype=np.float32), matrix, INTERPRETED)
    normal = np.where(abs(weights) < np.finfo(np.float32).tiny, 0, weights)
    np.testing.assert_array_equal(result, rounded(normal).T)


def test_every_float16():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 16)
    matrix = ops.QuantizedMatrix.from_gguf(values.view(np.uint8), Type.F16, INTERPRETED)
    result, finite = ops.matmul(np.eye(16), matrix, INTERPRETED).T, np.isfinite(values).all(axis=1)
    np.testing.assert_array_equal(result[finite], rounded(values[finite]))
    assert np.isnan(result[~finite]).all()


@pytest.mark.parametrize(
    ("type", "rows", "outputs", "columns"),
    [
        (Type.Q4_K, 1, 700, 4096),
        (Type.Q6_K, 64, 130, 2816),
        (Type.Q8_0, 530, 600, 2144),
        (Type.Q5_1, 3, 1, 32),
        (Type.BF16, 17, 300, 2051),
    ],
)
def test_odd_shapes_with_add(type, rows, outputs, columns):
    matrix, weights = random_matrix(type, outputs, columns)
    x, add = random_rows(rows, columns), random_rows(rows, outputs)
    assert_product(ops.matmul(x, matrix, INTERPRETED, add), x, weights, add)


def test_several_matrices_and_padding_rows():
    matrices, weights = zip(random_matrix(Type.Q4_0, 9, 96), random_matrix(Type.F16, 140, 96), strict=True)
    x = random_rows(1024, 96)
    x[70:] = np.nan
    for result, dense in zip(ops.matmuls(x, matrices, INTERPRETED, live=70), weights, strict=True):
        assert_product(result[:70], x[:70], dense)


@pytest.mark.parametrize("offsets", [(0, 3, 3, 140, 150), (70, 70, 71, 128, 130), (9, 9, 9, 9, 9)])
def test_grouped(offsets):
    matrices, weights = zip(*(random_matrix(Type.Q4_0, 300, 96, seed) for seed in range(4)), strict=True)
    stack, x = jax.tree.map(lambda *words: jnp.stack(words), *matrices), random_rows(150, 96)
    result = np.asarray(tpu.grouped_matmul(INTERPRETED, x, stack, np.array(offsets, np.int32)))
    for start, end, dense in zip(offsets, offsets[1:], weights, strict=False):
        assert_product(result[start:end], x[start:end], dense)
    assert not result[: offsets[0]].any() and not result[offsets[-1] :].any()


def test_only_groups_with_rows_are_visited():
    groups, tiles, count = tpu._visits(jnp.array([70, 70, 71, 71, 130, 130]), 256, 64, stacked=True)
    assert (groups[:count].tolist(), tiles[:count].tolist()) == ([1, 3, 3], [1, 1, 2])


def test_same_bits_for_any_rows_tiles_and_groups():
    matrix, x = seeded_matrix(FORMATS["Q8_0"], 512, 2304, INTERPRETED, 0), random_rows(200, 2304)
    whole = ops.matmul(x, matrix, INTERPRETED)
    assert_product(whole, x, matrix.dequantize())
    for rows in (1, 40):
        np.testing.assert_array_equal(ops.matmul(x[-rows:], matrix, INTERPRETED), whole[-rows:])
    (tiled,) = tpu.matmul(INTERPRETED, 200, x, (matrix,), None, tiles=tpu.Tiles(112, 256))
    np.testing.assert_array_equal(tiled, whole)
    stack = dataclasses.replace(matrix, words=jnp.stack([matrix.words] * 2))
    np.testing.assert_array_equal(grouped_matmul(x, stack, np.array([7, 193]), INTERPRETED), whole)


def test_the_layout_wastes_no_sublanes_and_still_reads_back():
    matrix, weights = random_matrix(Type.Q8_0, 130, 576)
    assert matrix.words.shape == (2, 1, 160, 128)  # 9 blocks of 17 words
    np.testing.assert_array_equal(matrix.dequantize(), weights)
    np.testing.assert_array_equal(matrix.take(np.array([129, 3])), weights[[129, 3]])


@pytest.mark.parametrize("name", FORMATS)
def test_lowers_at_8b_shapes(name):
    shapes = [(1, 4096, 14336), (64, 128256, 4096), (2048, 14336, 4096), (8, 4096, 3584)]
    for rows, outputs, columns in shapes if name in ("Q4_K", "Q6_K", "Q8_0") else shapes[:1]:
        matrix = ops.QuantizedMatrix.abstract(FORMATS[name], outputs, columns, LOWERED)
        x = jax.ShapeDtypeStruct((rows, columns), np.float32)
        assert "tpu_custom_call" in lower(functools.partial(ops.matmul, backend=LOWERED), "tpu", x, matrix)


@pytest.mark.parametrize("rows", [4, 8192])
def test_the_grouped_form_lowers(rows):
    matrix = ops.QuantizedMatrix.abstract(FORMATS["MXFP4"], 2880, 2880, LOWERED)
    stack = jax.tree.map(lambda words: jax.ShapeDtypeStruct((32, *words.shape), words.dtype), matrix)
    x, sizes = jax.ShapeDtypeStruct((rows, 2880), np.float32), np.zeros(32, np.int32)
    text = lower(functools.partial(grouped_matmul, backend=LOWERED), "tpu", x, stack, sizes)
    assert "tpu_custom_call" in text


@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "BF16"])
@pytest.mark.parametrize(("outputs", "columns"), [(262144, 8192), (8192, 28672), (16384, 53248)])
def test_tiles_fit_the_vmem_budget(name, outputs, columns):
    matrix = ops.QuantizedMatrix.abstract(FORMATS[name], outputs, columns, LOWERED)
    for rows in (1, 64, 8192):
        for tiles in tpu.candidate_tiles(LOWERED, matrix.format, rows):
            assert tiles.fitted(rows, matrix).vmem_bytes(matrix) <= VMEM_BUDGET
