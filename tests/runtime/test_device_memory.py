"""Sizing on an accelerator, which a stand-in plays."""

from types import SimpleNamespace

import jax
import pytest

import lamina
import lamina_ops as ops
from lamina.evals.shapes import SHAPES, Shape, blueprint_of
from lamina.models.families import outline
from lamina.options import LoadOptions
from lamina.runtime.budget import Budget, free_bytes
from lamina.runtime.setup import Setup
from runtime.processes import run_python

GB = 10**9


def plan(shape, type, limit, in_use=0, **options):
    device = SimpleNamespace(
        platform="gpu", memory_stats=lambda: {"bytes_limit": limit, "bytes_in_use": in_use}
    )
    blueprint = blueprint_of(shape, type, ops.Backend("gpu-wgmma"))
    model = outline(blueprint)
    return Setup(
        blueprint,
        model,
        Budget.plan(model, LoadOptions(**options), blueprint, [device]),
        LoadOptions(**options),
    )


def test_the_cache_is_what_the_context_and_the_sequences_need():
    budget = plan(SHAPES["llama-3.1-8b"], "Q4_K_M", 60 * GB, context=1024, max_sequences=64).budget
    assert budget.cache_tokens == 64 * 1024 and budget.cache_bytes == 64 * 1024 * 32 * 2 * 8 * 128 * 2
    assert budget.weight_bytes == pytest.approx(4.92 * GB, rel=0.02)  # the size of the published file


def test_the_cache_follows_what_the_allocator_has_left():
    setup = plan(SHAPES["llama-3.1-8b"], "Q4_K_M", 18 * GB, in_use=8 * GB)
    setup.check_fit()
    assert 4096 < setup.budget.cache_tokens < 16 * 4096 and setup.budget.needed_bytes < 10 * GB


def test_a_context_that_cannot_fit_is_refused_with_both_figures(refused):
    setup = plan(SHAPES["llama-3.1-8b"], "Q4_K_M", 18 * GB, context=131072)
    with refused(setup.budget.needed_bytes, 18 * GB, 131072):
        setup.load_weights()


def test_a_small_model_takes_little_of_a_large_card():
    smol = Shape(30, 576, 1536, 9, 3, 49152, tied=True)
    assert plan(smol, "Q8_0", 60 * GB, context=2048).budget.needed_bytes < 3 * GB


@pytest.mark.parametrize(
    ("environment", "seen"),
    [
        ({}, "false"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, None),
    ],
)
def test_memory_is_not_reserved_unless_the_user_says_so(path, environment, seen):
    code = """
        import os, sys, lamina
        from jax._src import xla_bridge
        start, before, name = xla_bridge._init_backend, dict(os.environ), "XLA_PYTHON_CLIENT_PREALLOCATE"
        xla_bridge._init_backend = lambda platform: (print(os.environ.get(name)), start(platform))[1]
        lamina.load(sys.argv[1])
        assert os.environ.get(name) == before.get(name)
    """
    assert set(run_python(code, path, **environment).split()) == {str(seen)}


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ("9.0", ["gpu-wgmma", "gpu-mma", "xla"]),
        ("8.0", ["gpu-mma", "xla"]),
        ("12.0", ["gpu-mma", "xla"]),
        ("7.5", ["xla"]),
    ],
)
def test_the_kernels_follow_the_card(capability, expected):
    client = SimpleNamespace(platform_version="PJRT C API\ncuda 13000")
    assert (
        ops.implementations(SimpleNamespace(platform="gpu", client=client, compute_capability=capability))
        == expected
    )


def test_a_cache_that_is_not_yet_written_is_not_counted_as_free(tiny, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1 << 40))
    device = jax.devices("cpu")[0]
    with lamina.load(tiny[0]) as llm:
        beside = free_bytes(device)
    assert free_bytes(device) - beside >= llm.budget.cache_bytes > 0
