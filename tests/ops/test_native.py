"""The layer under the CPU kernels: instruction sets, threads, bounds and the disk cache."""

import ctypes
import dataclasses
import mmap
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lamina_ops as ops
from blocks import Type, random_blocks
from lamina_ops import disk_cache
from lamina_ops.native import compiler, cores, dispatcher, ffi, pool
from lamina_ops.native.instructions import INSTRUCTION_SETS
from lamina_ops.native.zeros import untouched_zeros
from recurrent_cases import CASES

DOT_INSTRUCTIONS = {
    "avx512-vnni": r"vpdpbusd.*zmm",
    "avx-vnni": r"\{vex\}\s+vpdpbusd.*ymm",
    "avx2": r"vpmaddubsw.*ymm",
    "arm-dotprod": r"sdot.*\.4b\[",
}
needs_kernels = pytest.mark.skipif(ops.implementations() == ["xla"], reason="this CPU has no kernels")


def assembly(module, isa):
    return compiler.target_machine(isa).emit_assembly(compiler.optimize(module, isa))


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize(
    "formats", [["Q8_0", "Q4_K", "IQ4_NL", "F16"], pytest.param(ops.FORMATS, marks=pytest.mark.slow)]
)
def test_kernels_compile_for_every_instruction_set(name, formats, monkeypatch):
    compiled = {}

    def compile_only(kernel, generate, isa):
        compiled[kernel] = compiled.get(kernel) or assembly(generate(), isa)
        return 0

    monkeypatch.setattr(pool, "register", compile_only)
    monkeypatch.setattr(pool, "start_threads", lambda count: None)
    target = ops.Backend(name, threads=77)  # no other test has this back end, so none shares these traces

    def everything(x, matrices, pages):
        heads = ops.rms_norm(ops.swiglu(x, x, target), x[0], 1e-5, target).reshape(len(x), 4, 64)
        (heads,), rows = ops.rotate((heads,), x[:, :64], x[:, :64], target), jnp.arange(len(x))
        ops.paged_attention(heads, heads, heads, pages, ops.Placement(rows, rows, rows[None]), target, 1.0)
        for case in CASES.values() if formats is ops.FORMATS else ():
            case.call(*case.operands(2), None, None, target)
        ops.top_tokens(x, ops.softmax_summary(x, target)[0], 4, target)
        return [ops.matmul(x, matrix, target) for matrix in matrices]

    matrices = [ops.QuantizedMatrix.abstract(ops.FORMATS[format], 64, 256) for format in formats]
    for rows in (1, 16):
        pages = ops.KeyValuePages.empty(1, 4, 64, 64, target)
        jax.eval_shape(everything, jnp.zeros((rows, 256)), matrices, pages)
    jax.clear_caches()
    integer_kernels = [
        code for kernel, code in compiled.items() if "multiply" in kernel and "ByteScheme" in kernel
    ]
    assert len(integer_kernels) == 2 * sum(matrix.format.codes is not None for matrix in matrices)
    assert all(re.search(DOT_INSTRUCTIONS[name], code) for code in integer_kernels)
    assert name == "avx512-vnni" or not any("zmm" in code for code in compiled.values())
    assert "pthread_cond_wait" in assembly(
        dispatcher.generate(INSTRUCTION_SETS[name]), INSTRUCTION_SETS[name]
    )


def fenced(array):
    """The array, ending as near as alignment allows to memory that faults when touched."""
    array, page = np.asarray(array), mmap.PAGESIZE
    size = array.nbytes + -array.nbytes % page
    block = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + start), ctypes.c_size_t(page), 0)
            == 0
        )
    placed = np.ndarray(array.shape, array.dtype, block, page + (size - array.nbytes) // 64 * 64)
    placed[...] = array
    on_device = jax.device_put(placed, may_alias=True)
    assert on_device.unsafe_buffer_pointer() == placed.ctypes.data
    return on_device


@needs_kernels
@pytest.mark.parametrize("type", [Type.F16, Type.Q8_0, Type.Q4_K], ids=lambda type: type.name)
@pytest.mark.parametrize("tokens", [1, 21])
def test_matmul_stays_inside_its_buffers(type, tokens):
    matrix = ops.QuantizedMatrix.from_gguf(random_blocks(type, 80, 768), type)
    x, chosen = np.ones((tokens, 768), np.float32), ops.Backend.choose()
    result = ops.matmul(fenced(x), jax.tree.map(fenced, matrix), chosen, fenced(x[:, :80]), jnp.int32(10**9))
    np.testing.assert_array_equal(result, ops.matmul(x, matrix, chosen) + 1)


@needs_kernels
def test_attention_stays_inside_its_buffers_whatever_the_tables_hold():
    random, x = np.random.default_rng(0), fenced(np.ones((16, 2, 32), np.float32))
    pages = jax.tree.map(
        lambda array: fenced(array + 1), ops.KeyValuePages.empty(3, 2, 32, 32, ops.Backend.choose())
    )
    wild = np.array([-(2**31), -1, 0, 1, 2, 3, 127, 128, 2**31 - 1], np.int32)
    for _ in range(50):
        sequences, slots, table = (random.choice(wild, shape) for shape in (16, 16, (2, 8)))
        placement = ops.Placement(fenced(sequences), fenced(slots), fenced(table))
        out, _ = ops.paged_attention(x, x, x, pages, placement, ops.Backend.choose(), 1.0)
        placed = (sequences >= 0) & (sequences < 2) & (slots >= 0) & (slots < 128)
        np.testing.assert_allclose(np.asarray(out)[placed], 1, rtol=1e-6)


@needs_kernels
def test_calls_from_many_threads_share_the_pool():
    matrix = ops.QuantizedMatrix.from_gguf(random_blocks(Type.Q8_0, 512, 256), Type.Q8_0)
    x = np.random.default_rng(0).standard_normal((21, 256), np.float32)
    expected = np.asarray(ops.matmul(x, matrix, ops.Backend.choose(threads=1)))

    def work(threads):
        chosen = ops.Backend.choose(threads=threads)
        return all(np.array_equal(ops.matmul(x, matrix, chosen), expected) for _ in range(200))

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(work, [2, 3, 4, 8]))


def test_an_unknown_ffi_version_gets_the_xla_form(monkeypatch):
    assert ffi.is_known()
    monkeypatch.setattr(ffi, "KNOWN_VERSIONS", set())
    monkeypatch.setattr(ffi, "is_known", ffi.is_known.__wrapped__)
    assert ops.Backend.choose().implementation == "xla"


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "50000 100000"}, 1),
        ({"jobs/cpu.max": "350000 100000", "jobs/mine/cpu.max": "600000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_follow_the_affinity_mask_and_the_quota(files, threads, tmp_path, monkeypatch):
    for name, text in (files | {"own": "0::/jobs/mine\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8), raising=False)
    assert ops.Backend.choose().threads == threads


def test_the_disk_cache_rebuilds_what_is_damaged_and_does_without_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LAMINA_CACHE_DIR", str(tmp_path))
    assert disk_cache.cached("kind", "key", lambda: b"first") == b"first"
    assert disk_cache.cached("kind", "key", lambda: b"second") == b"first"
    (entry,) = (tmp_path / "kind").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert disk_cache.cached("kind", "key", lambda: b"third") == b"third"
    monkeypatch.setenv("LAMINA_CACHE_DIR", str(entry))
    assert disk_cache.cached("kind", "key", lambda: b"fourth") == b"fourth"


def test_queries_that_would_overflow_the_stack_get_the_xla_form():
    backend, q, k = ops.Backend.choose(), np.ones((1, 1, 8192)), np.ones((1, 1, 8192))
    pages, placement = (
        ops.KeyValuePages.empty(1, 1, 8192, 8192, backend),
        ops.Placement(*np.zeros((2, 1)), np.zeros((1, 1))),
    )
    assert ops.attention_implementation(1, pages, backend) == "xla"
    np.testing.assert_array_equal(ops.paged_attention(q, k, k, pages, placement, backend, 1.0)[0], q)


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_recurrent_kernels_stay_in_bounds_and_keep_their_bits_in_wider_strips(case, monkeypatch):
    backend, operands = ops.Backend.choose(threads=1), jax.tree.map(fenced, case.operands(40))
    expected, _ = case.call(*operands, None, None, backend)
    isa = INSTRUCTION_SETS[backend.implementation]
    other = dataclasses.replace(isa, name="other", vectors=1 if isa.vectors > 1 else 4)
    monkeypatch.setitem(INSTRUCTION_SETS, "other", other)
    np.testing.assert_array_equal(
        case.call(*operands, None, None, ops.Backend("other", threads=2))[0], expected
    )


@pytest.mark.parametrize("shape", [(3,), (1000, 777)])
def test_untouched_zeros_are_zeros_that_can_be_donated(shape):
    like, cpu = jax.ShapeDtypeStruct(shape, np.float32), ops.Backend.choose().cpu
    add_one = jax.jit(lambda x: x + 1, donate_argnums=0)
    for _ in range(4):  # later ones may get the memory of those before
        zeros = untouched_zeros(cpu, like)
        address, ones = zeros.unsafe_buffer_pointer(), add_one(zeros)
        assert ones.unsafe_buffer_pointer() == address and (np.array(ones) == 1).all()
