"""A Pallas kernel is used only once it has matched the reference on the device."""

import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import lamina_ops as ops
from attention_cases import Case
from blocks import Type
from lamina_ops import pallas
from lamina_ops.attention import xla as attention
from lamina_ops.matmul import xla as matmul
from lamina_ops.quant.seeded import seeded_matrix
from lowering import lower

_numbers = itertools.count(100)


def refuse(result):
    raise NotImplementedError("cannot compile")


FAULTS = {
    "refuses to compile": (refuse, "cannot compile"),
    "is wrong in one row": (lambda result: result.at[-1].multiply(1.1), "differs from the reference"),
    "gives NaN": (lambda result: result.at[0, 0].set(np.nan), "differs from the reference"),
}


def backend_whose_kernels(change, monkeypatch):
    kernels = SimpleNamespace(
        supports=lambda *shape: True,
        matmul=lambda *arguments: tuple(map(change, matmul.matmul(*arguments))),
        attend=lambda *arguments: change(attention.attend(*arguments)),
    )
    monkeypatch.setattr(pallas, "kernels", lambda op, backend: kernels)
    return ops.Backend("tpu", threads=next(_numbers), device=jax.devices()[0])  # a new one is checked anew


def product(backend):
    matrix = seeded_matrix(ops.FORMATS["Q4_0"], 128, 64, ops.Backend("tpu"), 0)
    return ops.matmul(np.ones((3, 64)), matrix, backend), ops.matmul_implementation(matrix, backend)


@pytest.mark.parametrize(("change", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_matmul_is_reported_and_replaced(change, cause, monkeypatch):
    with pytest.warns(RuntimeWarning, match=f"tpu matmul kernel.*Q4_0.*{cause}"):
        result, ran = product(backend_whose_kernels(change, monkeypatch))
    assert ran == "xla"
    np.testing.assert_array_equal(result, product(ops.Backend())[0])


def test_a_kernel_that_agrees_is_used(monkeypatch):
    result, ran = product(backend_whose_kernels(lambda result: result * 1.001, monkeypatch))
    assert ran == "tpu"
    np.testing.assert_allclose(result, product(ops.Backend())[0] * 1.001, rtol=1e-6)


def test_faulty_attention_is_reported_and_replaced(monkeypatch):
    backend, case = backend_whose_kernels(lambda result: -result, monkeypatch), Case(lengths=(9,))
    with pytest.warns(RuntimeWarning, match="tpu attention kernel"):
        (result,) = case.run(backend, [case.rows], 16)
    np.testing.assert_allclose(result, case.expected(backend)[0], atol=1e-5)


def test_exact_precision_keeps_every_bit_on_any_device():
    """With TF32, 1 + 2**-12 would come back as 1."""
    x, backend = np.full((256, 256), 1 + 2**-12, np.float32), ops.Backend("gpu-wgmma", "exact")
    identity = ops.QuantizedMatrix.from_gguf(np.eye(256, dtype=np.float32).view(np.uint8), Type.F32, backend)
    np.testing.assert_array_equal(ops.matmul(x, identity, backend), x)
    program = lower(lambda x, matrix: ops.matmul(x, matrix, backend), "gpu-wgmma", x, identity)
    assert program.count("dot_general") == program.count("precision = [HIGHEST, HIGHEST]") == 1
