"""Compiles the GPU kernels on a machine with no GPU, prints their registers, and fails if one spills.

    pip install jax-cuda13-plugin jax-cuda13-pjrt nvidia-cuda-nvcc nvidia-cuda-runtime
    python benchmarks/compile_for_h100.py [part of a case's name ...]

The wgmma kernels are compiled for an H100 (sm_90a), and the mma kernels for an A100 (sm_80). It also
compiles the whole step at Llama-3.1-8B's shapes, and fails if that holds an expanded weight matrix.
"""

import argparse
import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from lamina.evals.family_shapes import FAMILY_LAYOUTS, seeded_checkpoint
from lamina.evals.shapes import SHAPES, abstract_step_arguments, blueprint_of
from lamina.models.blueprint import Blueprint
from lamina.models.families import outline
from lamina.models.module import find
from lamina.runtime.step import forward, step
from lamina_ops.attention import gpu as attention_gpu
from lamina_ops.attention.encoding import Encoding
from lamina_ops.attention.pages import KeyValuePages, LatentPages, Placement, Scoring, Sight
from lamina_ops.backend import Backend
from lamina_ops.matmul import gpu as matmul_gpu
from lamina_ops.quant.formats import FORMATS
from lamina_ops.quant.matrix import QuantizedMatrix

# Name, major version, multiprocessors, and KiB of shared memory in each.
DEVICES = {
    "gpu-wgmma": ("NVIDIA H100 80GB HBM3", 9, 132, 228),
    "gpu-mma": ("NVIDIA A100-SXM4-80GB", 8, 108, 164),
}
TARGET = """
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: 0 }}
  core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {for_block} shared_memory_per_core: {shared}
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3350000000000 l2_cache_size: 52428800 device_memory_size: 85000000000
}}
platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 12 }} runtime_version {{ major: 13 }}
device_description_str: "{name}"
"""


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # pytrees of anything with a shape and a dtype
    donated: int | None = None


def matmul_cases(backend: Backend) -> Iterator[Case]:
    def operands(name: str, rows: int, outputs: int, columns: int) -> tuple[Any, QuantizedMatrix]:
        x = jax.ShapeDtypeStruct((rows, columns), jnp.float32)
        return x, QuantizedMatrix.abstract(FORMATS[name], outputs, columns, backend)

    def product(name: str, rows: int, outputs: int, columns: int) -> Case:
        x, matrix = operands(name, rows, outputs, columns)
        arguments = jax.ShapeDtypeStruct((), jnp.int32), x, (matrix,), None
        return Case(
            f"matmul {name} {rows}x{columns}x{outputs}", partial(matmul_gpu.matmul, backend), arguments
        )

    for name, format in FORMATS.items():
        if matmul_gpu.supports(backend, format):
            yield from (product(name, rows, 4096, 14336) for rows in (1, 2048))
    yield from (product("Q4_K", rows, 14336, 4096) for rows in (1, 16, 32, 64, 256, 2048))
    for rows in (1, 64, 2048):
        shapes = ("Q4_K", 4096), ("Q4_K", 1024), ("Q6_K", 1024)
        xs, matrices = zip(*(operands(name, rows, outputs, 4096) for name, outputs in shapes), strict=True)
        arguments = jax.ShapeDtypeStruct((), jnp.int32), xs[0], matrices, None
        yield Case(f"matmuls Q, K and V {rows}x4096", partial(matmul_gpu.matmul, backend), arguments)
    for rows in (8, 4096):
        x, matrix = operands("Q4_K", rows, 14336, 4096)
        stack = jax.tree.map(lambda words: jax.ShapeDtypeStruct((8, *words.shape), words.dtype), matrix)
        arguments = x, stack, jax.ShapeDtypeStruct((9,), jnp.int32)
        yield Case(f"grouped Q4_K {rows}x4096x14336", partial(matmul_gpu.grouped_matmul, backend), arguments)


def attention_cases(backend: Backend) -> Iterator[Case]:
    def case(rows: int, heads: int, kv_heads: int, key_size: int, value_size: int, type: Any) -> Case:
        def operands() -> tuple[Any, ...]:
            pages: Any = KeyValuePages.empty(512, kv_heads, key_size, value_size, backend, Encoding(type))
            if value_size < key_size:
                pages = LatentPages.empty(512, key_size, value_size, backend, Encoding(type))
            placement = Placement(jnp.zeros(rows), jnp.zeros(rows), jnp.zeros((64, 128)))
            sight = Sight.of(placement, pages.keys, None, None, True)
            return jnp.zeros((rows, heads, key_size)), pages, sight, jnp.zeros(heads)

        scoring = Scoring(key_size**-0.5, soft_cap=50.0 if key_size == 256 else None)
        name = f"attention {type} {rows}x{heads}/{kv_heads}x{key_size}/{value_size}"
        return Case(name, partial(attention_gpu.attend, backend, scoring=scoring), jax.eval_shape(operands))

    for heads, kv_heads, *sizes in (32, 8, 128, 128), (32, 8, 64, 64), (8, 4, 256, 256), (128, 1, 576, 512):
        for type in "f16", "bf16", "q8_0", "q4_0":
            if attention_gpu.supports(backend, heads // kv_heads, *sizes, type):
                yield from (case(rows, heads, kv_heads, *sizes, type) for rows in (1, 2048))


def step_cases(backend: Backend) -> Iterator[Case]:
    model = outline(blueprint_of(SHAPES["llama-3.1-8b"], "Q4_K_M", backend))
    for tokens in 1, 2048:
        arguments = abstract_step_arguments(model, tokens, context=3072)  # so no cache is a matrix's size
        yield Case(f"step 8B Q4_K_M {tokens} tokens", step, arguments, donated=1)


def family_cases(backend: Backend) -> Iterator[Case]:
    for group in FAMILY_LAYOUTS:
        model = outline(Blueprint(seeded_checkpoint(group), backend))
        for tokens in 1, 512:
            arguments = abstract_step_arguments(model, tokens)[:3]
            yield Case(f"family {group} {tokens} tokens", forward, arguments, donated=1)


def expanded_matrices(case: Case, program: str) -> set[tuple[int, ...]]:
    """Float arrays in a compiled step that have as many numbers as a matrix, and no axis of tokens."""
    model, _, batch, _ = case.arguments
    sizes = {math.prod(matrix.shape) for matrix in find(QuantizedMatrix, model)}
    found = re.findall(r"\b(?:f32|f16|bf16)\[([\d,]+)\]", program)
    shapes = {tuple(size for size in map(int, text.split(",")) if size > 1) for text in found}
    return {shape for shape in shapes if math.prod(shape) in sizes and batch.tokens.shape[0] not in shape}


CASES: list[Callable[[Backend], Iterator[Case]]] = [matmul_cases, attention_cases, step_cases, family_cases]


def compile_case(case: Case, implementation: str) -> Any:
    name, major, cores, kib = DEVICES[implementation]
    target = TARGET.format(name=name, major=major, cores=cores, shared=kib * 1024, for_block=(kib - 1) * 1024)
    (device,) = topologies.get_topology_desc(name, "cuda", target_config=target, topology="1x1x1").devices
    placed = jax.sharding.make_single_device_sharding(device)
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), case.arguments
    )
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(name, cores, "gpu"))
    # Mosaic GPU takes an absent device for Hopper, whatever its name.
    architecture = mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", return_value=(major, 0))
    with jax.sharding.use_abstract_mesh(mesh), architecture:
        lowered = jax.jit(case.function, donate_argnums=case.donated).lower(*arguments)
    return lowered.compile({"xla_gpu_autotune_level": 0})


def check(case: Case, implementation: str, folder: Path) -> bool:
    """Prints what ptxas said of the case's kernels."""
    folder.mkdir(parents=True)
    os.environ["MOSAIC_GPU_DUMP_TO"] = str(folder)
    start = time.perf_counter()
    compiled = compile_case(case, implementation)
    temporary = compiled.memory_analysis().temp_size_in_bytes
    log = "".join(path.read_text() for path in sorted(folder.glob("*.ptxas")))
    registers = [int(count) for count in re.findall(r"Used (\d+) registers", log)]
    spilled = sum(int(count) for count in re.findall(r"(\d+) bytes spill stores", log))
    warnings = re.findall(r"Potential Performance Loss.*", log)  # such as wgmmas that cannot overlap
    if case.function is step:
        warnings += [f"expanded weights {shape}" for shape in expanded_matrices(case, compiled.as_text())]
    print(
        f"{implementation:10} {case.name:36} registers {registers}, spilled {spilled} bytes,",
        f"temporaries {temporary / 1e6:.1f} MB, {time.perf_counter() - start:.1f} s",
        *warnings,
        flush=True,
    )
    # ptxas says nothing of a kernel that an earlier case has compiled.
    return "mosaic_gpu" in compiled.as_text() and not spilled and not warnings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""], help="only cases whose names contain one of these")
    parser.add_argument("--implementation", choices=DEVICES)
    parser.add_argument("--dump", type=Path, help="a new folder in which to keep the PTX and ptxas's logs")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    with tempfile.TemporaryDirectory() as scratch:
        passed = [
            check(case, implementation, Path(options.dump or scratch, implementation, case.name))
            for implementation in ([options.implementation] if options.implementation else DEVICES)
            for cases in CASES
            for case in cases(Backend(implementation))
            if any(name in case.name for name in options.names)
        ]
    if not passed or not all(passed):
        sys.exit(f"{passed.count(False)} of {len(passed)} cases failed")


if __name__ == "__main__":
    main()
