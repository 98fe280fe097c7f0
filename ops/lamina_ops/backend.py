"""Which form of each op runs, and how a tuned form borrows its derivatives from the reference."""

import dataclasses
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp

from lamina_ops.native import ffi
from lamina_ops.native.dispatcher import MAX_THREADS
from lamina_ops.native.instructions import INSTRUCTION_SETS, host_instruction_sets
from lamina_ops.native.launch import Cpu

Precision = Literal["fast", "exact"]
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@dataclasses.dataclass(frozen=True)
class Backend:
    """How ops run. It is hashable, to be a static argument of `jax.jit`."""

    implementation: str = "xla"
    precision: Precision = "fast"
    threads: int = 1

    @classmethod
    def choose(
        cls, implementation: str | None = None, precision: Precision = "fast", threads: int | None = None
    ) -> "Backend":
        """The fastest implementation for JAX's default device, unless one is named."""
        available = implementations()
        if implementation not in (None, *available):
            raise ValueError(f"implementation {implementation!r} is not among {', '.join(available)}")
        if threads is not None and not 1 <= threads <= MAX_THREADS:
            raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
        return cls(implementation or available[0], precision, threads or default_threads())

    @property
    def cpu(self) -> Cpu | None:
        isa = INSTRUCTION_SETS.get(self.implementation)
        return Cpu(isa, self.threads) if isa else None


def default_device() -> Any:
    """Where JAX puts new arrays, which a `jax.default_device` block can change."""
    with jax.ensure_compile_time_eval():
        (device,) = jax.device_put(0).devices()
    return device


def implementations() -> list[str]:
    """Those that JAX's default device can run, the fastest first."""
    native = default_device().platform == "cpu" and sys.platform != "win32" and ffi.is_known()
    return [*(isa.name for isa in host_instruction_sets() if native), "xla"]


def default_threads() -> int:
    """The cores that this process may use, by its affinity mask and its cgroups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, MAX_THREADS, *map(math.floor, _cpu_quotas())))


def _cpu_quotas() -> list[float]:
    def words(*paths: Path) -> list[str]:
        return [word for path in paths if path.is_file() for word in path.read_text().split()]

    own = [Path(line.rpartition(":/")[2]) for line in words(OWN_CGROUPS)]
    limits = []
    for group in {Path(), *own, *(parent for path in own for parent in path.parents)}:
        version_1 = CGROUPS / "cpu" / group
        limits += [words(CGROUPS / group / "cpu.max")]
        limits += [words(version_1 / "cpu.cfs_quota_us", version_1 / "cpu.cfs_period_us")]
    return [int(limit[0]) / int(limit[1]) for limit in limits if len(limit) == 2 and limit[0].isdigit()]


def dispatch(
    backend: Backend,
    reference: Callable[..., Any],
    kernel: Callable[..., Any],
    live: Any,
    *arrays: Any,
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda form: form,
) -> Any:
    """`kernel(cpu, live, *arrays)` where the back end has kernels, else `reference(*arrays)`.

    Only the first `live` rows of the result are defined; None means all. Derivatives are the reference's,
    recomputed in the backward pass so that no expanded weight is kept for it. `wrap` may add a vmap rule.
    """

    @wrap
    def form(live: jax.Array, *arrays: Any) -> Any:
        return kernel(backend.cpu, live, *arrays) if backend.cpu else reference(*arrays)

    op = jax.custom_jvp(lambda *arguments: form(*arguments))

    @op.defjvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        return op(*primals), jax.jvp(jax.checkpoint(reference), primals[1:], tangents[1:])[1]

    return op(jnp.asarray(jnp.iinfo(jnp.int32).max if live is None else live, jnp.int32), *arrays)
