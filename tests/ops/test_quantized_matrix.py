import copy

import gguf
import jax
import numpy as np
import pytest

from blocks import TYPES, Type, random_blocks
from lamina_ops import FORMATS, QuantizedMatrix

COMMON = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4 F16 BF16".split()  # noqa: SIM905


def test_every_type_that_gguf_dequantizes_has_a_format():
    assert {type.name for type in TYPES} == set(FORMATS)


@pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)
def test_values_equal_the_gguf_package(type):
    raw = random_blocks(type, 37, 3 * max(gguf.GGML_QUANT_SIZES[type][0], 7))
    matrix, expected = QuantizedMatrix.from_gguf(raw, type), gguf.dequantize(raw, type)
    assert matrix.shape == expected.shape
    whole, some = jax.jit(lambda m: (m.dequantize(), m.take(np.array([36, 0, 17]))))(matrix)
    np.testing.assert_array_equal(whole, expected)
    np.testing.assert_array_equal(some, expected[[36, 0, 17]])


@pytest.mark.parametrize(("type", "scales"), [(Type.MXFP4, range(2, 252)), (Type.NVFP4, range(256))])
def test_every_one_byte_scale(type, scales):
    raw = random_blocks(type, len(scales), gguf.GGML_QUANT_SIZES[type][0])
    raw[:, 0] = scales
    values = jax.jit(QuantizedMatrix.dequantize)(QuantizedMatrix.from_gguf(raw, type))
    np.testing.assert_array_equal(values, gguf.dequantize(raw, type))


@pytest.mark.parametrize("name", COMMON)
def test_common_types_stay_within_5_percent_of_their_size(name):
    block, size = gguf.GGML_QUANT_SIZES[Type[name]]
    assert 4 * FORMATS[name].words / FORMATS[name].columns <= 1.05 * size / block


@pytest.mark.parametrize("run", [1, 5, 16, 21])
def test_rows_can_be_written_in_runs_of_any_length(run):
    raw = random_blocks(Type.Q4_0, 50, 64)
    whole = QuantizedMatrix.from_gguf(raw, Type.Q4_0).words
    words = np.zeros_like(whole)
    for first in range(0, 50, run):
        QuantizedMatrix.write_rows(words, first, raw[first : first + run], Type.Q4_0)
    np.testing.assert_array_equal(words, whole)


def test_a_row_outside_the_matrix_is_nan():
    matrix = QuantizedMatrix.from_gguf(random_blocks(Type.Q8_0, 5, 32), Type.Q8_0)
    assert np.isnan(matrix.take(np.array([-1, 5, 10**6]))).all()


def test_a_copy_has_the_same_structure():
    matrix = QuantizedMatrix.from_gguf(random_blocks(Type.Q8_0, 5, 32), Type.Q8_0)
    assert jax.tree.structure(copy.deepcopy(matrix)) == jax.tree.structure(matrix)
