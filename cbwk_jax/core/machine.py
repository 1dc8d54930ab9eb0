"""The cores and the memory that this process may use, as under Slurm, taskset or Docker."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

_SMALL_NEED = 2**24
MEMBERSHIP, MOUNTS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _control_groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's cgroups and their parents, and whether each is version 1."""
    lines = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            for level in (Path(group), *Path(group).parents):
                yield MOUNTS / controllers / level.relative_to("/"), bool(controllers)


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    if granted := int(os.environ.get("SLURM_CPUS_PER_TASK") or 0):  # not every cluster binds tasks
        limits.append(granted)
    for folder, is_old in _control_groups("cpu"):
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_old else ["cpu.max"]
        with contextlib.suppress(OSError, ValueError):  # no file, or "max"
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def _room_in_groups() -> Iterator[int]:
    for folder, is_old in _control_groups("memory"):
        limit, used = ("limit_in_bytes", "usage_in_bytes") if is_old else ("max", "current")
        with contextlib.suppress(OSError, ValueError):
            most = int((folder / f"memory.{limit}").read_text())
            yield most
            # Cached files count as used, and are dropped when room is needed.
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            files = (f"{'total_' * is_old}{age}_file" for age in ("active", "inactive"))
            cached = sum(int(counts.get(name, 0)) for name in files)
            yield most - int((folder / f"memory.{used}").read_text()) + cached


def _room_in_slurm_job() -> Iterator[int]:
    """Some clusters set no cgroup limit, but kill a job that uses more memory than it requested."""
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}", 0))
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if mebibytes := per_node or per_cpu * cpus:
        yield mebibytes * 2**20 - psutil.Process().memory_info().rss


def free_memory(needed: float = math.inf) -> int:
    """The host's free bytes. Asking takes a millisecond, so a small need is assumed to fit."""
    if needed <= _SMALL_NEED:
        return _SMALL_NEED
    limits = psutil.virtual_memory().available, *_room_in_groups(), *_room_in_slurm_job()
    return max(min(limits), 0)


def device_memory(device: Any) -> tuple[int, int] | None:
    """The bytes that JAX may use on a GPU, and how many of them are free. None for a CPU."""
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:
        return None
    return stats["bytes_limit"], stats["bytes_limit"] - stats.get("bytes_in_use", 0)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cbwk-jax")
