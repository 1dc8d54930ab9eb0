"""Choosing a program's layout on a GPU. A layout's `group` is the number of threads per run."""

from __future__ import annotations

from collections.abc import Sequence

from cbwk_jax.kernel.gpu.groups import InGroups
from cbwk_jax.kernel.gpu.picks import with_picks_recomputed
from cbwk_jax.kernel.gpu.threads import InThreads
from cbwk_jax.kernel.gpu.warps import WARP, InWarps
from cbwk_jax.kernel.graph import Graph
from cbwk_jax.kernel.planning.plan import Plan

GROUPS = 1, 4, 8, 16, WARP
MANY_RUNS = 2048  # fewer leave a card idle unless each takes a whole warp
_WARP_BYTES = 24 * 1024  # of shared memory, at which an H100 holds nine warps to a multiprocessor
_THREAD_BYTES = 1600  # one thread's share of that, plus about 200 registers


def group_for_many_runs(graph: Graph, shared: Sequence[bool]) -> int:
    """One thread if a run's arrays fit it, and else the smallest group whose arrays fit."""
    if InThreads(_plan_for_threads(graph, shared)).busy_bytes <= _THREAD_BYTES:
        return 1
    plan = Plan(graph, shared, "elements")
    return next((n for n in GROUPS[1:] if InGroups(plan, n).busy_bytes <= _WARP_BYTES), WARP)


def renderer_for(graph: Graph, shared: Sequence[bool], group: int) -> InWarps:
    if group == 1:
        return InThreads.for_plan(_plan_for_threads(graph, shared))
    return InGroups(Plan(graph, shared, "elements"), group)


def _plan_for_threads(graph: Graph, shared: Sequence[bool]) -> Plan:
    return Plan(with_picks_recomputed(graph), shared, "threads")
