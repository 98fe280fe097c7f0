"""What the TPU kernels share: a register's shape, the VMEM budget, the dot, and how they are launched."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from lamina_ops.backend import Backend

SUBLANES, LANES = 8, 128  # of a register of 32-bit numbers
VMEM_BUDGET = 48 * 2**20  # for what a kernel counts; a core has 64 MiB or more from v5e on
VMEM_LIMIT = VMEM_BUDGET + 8 * 2**20  # the compiler needs some of its own


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def dot(left: jax.Array, right: jax.Array, axis: int = 0) -> jax.Array:
    """A sum in float32 over `axis` of `right`, in one pass of the MXU whatever JAX's default precision is."""
    operands = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return jax.lax.dot_general(*operands, (((1,), (axis,)), ((), ())), "default", jnp.float32)


def launch_options(backend: Backend) -> dict[str, Any]:
    """For `pallas_call` on a grid of two axes, of which cores may share the first."""
    return {
        "compiler_params": pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=VMEM_LIMIT
        ),
        "interpret": pltpu.InterpretParams(detect_races=True) if backend.interpret else False,
    }
