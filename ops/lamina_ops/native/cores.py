"""How many threads the kernels use by default."""

import math
import os
from pathlib import Path

from lamina_ops.native.dispatcher import MAX_THREADS

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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
