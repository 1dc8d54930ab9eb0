"""Testing the CPU's kernel before a job relies on it.

The kernel is compiled and linked here, while a failure can still send the job to the scan. A user's
code may hold operations that no test covers, so with any, a few rounds are also compared with JAX.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import Sum
from cbwk_jax.core.keys import keys_as_words
from cbwk_jax.engine.edits import has_users_code
from cbwk_jax.engine.job import Job
from cbwk_jax.engine.round import TrialState
from cbwk_jax.kernel import KernelFault
from cbwk_jax.kernel.cache import cached
from cbwk_jax.runners.cpu import chunks
from cbwk_jax.runners.cpu.fused import Stages
from cbwk_jax.runners.cpu.stages import Stage
from cbwk_jax.runners.devices import quick_options
from cbwk_jax.types import Policy

RUNS, ROUNDS = 6, (0, 1, 2, 3, 5, 8, 13, 21, 34, 55)
_TOLERANCE = 1e-3  # of an array's largest entry
_NUDGES, _NUDGE = 4, 2.0**-21
_MOST_DISPUTED = 0.05  # of the rounds compared; above 0, since the nudges can miss a near tie
_T = TypeVar("_T")


def _agreement(first: TrialState, second: TrialState) -> np.ndarray:
    """Whether each array agrees. A `Sum` is compared by its value, since its error is rounding."""

    def is_close(a: Any, b: Any) -> bool:
        a, b = (np.asarray(x.value if isinstance(x, Sum) else x) for x in (a, b))
        if a.dtype.kind not in "fc":
            return np.array_equal(a, b)
        size = abs(b).max(where=np.isfinite(b), initial=0)
        return np.allclose(a, b, 0, _TOLERANCE * size, equal_nan=True)

    flags = jax.tree.map(is_close, first, second, is_leaf=lambda x: isinstance(x, Sum))
    return np.array(jax.tree.leaves(flags))


class Reference:
    """A stage that plays rounds of one run, compiled by XLA, to compare the kernel with."""

    def __init__(self, stage: Stage, options: dict[str, Any] | None) -> None:
        jaxpr: Any = stage.jaxpr
        self.form: Any = jax.tree.structure(stage.results[0])
        self.n_leaves = len(jax.tree.leaves(stage.results[0]))
        trial = jax.jit(lambda *args: jaxpr_as_fun(jaxpr)(*args)[: self.n_leaves])
        self._compiled = trial.lower(*jaxpr.in_avals).compile(options)
        self._random = np.random.default_rng(0)

    def __call__(self, args: list[np.ndarray]) -> TrialState:
        return self.form.unflatten(jax.device_get(self._compiled(*args)))

    def _nudged(self, x: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "f":
            return x
        factors = 1 + _NUDGE * self._random.choice([-1, 1], x.shape)
        return (np.asarray(x) * factors).astype(x.dtype)

    def disputes(self, args: list[np.ndarray], ours: TrialState) -> bool:
        """Whether JAX differs from `ours` in a result that slightly nudged inputs leave stable."""
        theirs = self(args)
        if not (differs := ~_agreement(ours, theirs)).any():
            return False
        for other in (self([*map(self._nudged, args)]) for _ in range(_NUDGES)):
            differs &= _agreement(other, theirs) & np.array_equal(other.pulls, theirs.pulls)
        return bool(differs.any())


def _disputed_share(stages: Stages, worker: chunks.Worker, runs: np.ndarray) -> float:
    """JAX restarts from the kernel's state in each round, so rounding errors cannot add up."""
    reference, disputed, now = Reference(stages.advance, quick_options()), list[bool](), 0

    def of(run: int, columns: Any) -> Any:
        return jax.tree.map(
            lambda c: c.array if c.rows is None else np.array(c.array[c.rows[run]]), columns
        )

    worker.start(runs)
    for t in (t for t in ROUNDS if t < stages.rules.horizon):
        worker.set_chunk(now, t)
        worker.advance(runs)
        worker.set_chunk(t, now := t + 1)
        before = [jax.tree.leaves(of(run, worker.arguments)) for run in runs]
        worker.advance(runs)
        after = (of(run, worker.arguments[0][0]) for run in runs)
        disputed += map(reference.disputes, before, after)
    return float(np.mean(disputed))


def _verify(stages: Stages, lanes: int, job: Job, policy: Policy) -> None:
    n_variants = 2 if stages.rules.stacked else 1
    policy = jax.tree.map(lambda x: x[:2], policy) if stages.rules.stacked else policy
    grid, runs = (n_variants, 1, RUNS // n_variants), np.arange(RUNS)
    job = replace(job, budgets=job.budgets.max(axis=0, keepdims=True))
    columns = chunks.run_columns(job, policy, grid, 0, stages.rules.stacked)
    outcome = chunks.empty_outcome(stages, runs)
    worker = chunks.Worker(stages, columns, outcome, runs, lanes, threading.Event())
    stages.advance.as_kernel()
    if has_users_code((job.env, policy)):
        key = "verdict", jax.__version__, worker.advance.key  # type: ignore[attr-defined]
        verdict = cached(key, lambda: str(_disputed_share(stages, worker, runs)).encode())
        if fault := as_fault(float(verdict)):
            raise KernelFault(fault)


def as_fault(disputed_share: float) -> str:
    """The error message for this share of disputed rounds, or "" if rounding can explain it."""
    words = f"the kernel differs from JAX in {disputed_share:.0%} of the rounds compared"
    return words if disputed_share > _MOST_DISPUTED else ""


def outside_any_trace(check: Callable[[Any], _T], inputs: Any, device: Any) -> _T:
    """`check(inputs)` on NumPy arrays, in a thread of its own. Traced values become ones."""

    def concrete(x: Any) -> np.ndarray:
        dtype = jnp.result_type(x)
        return np.ones(x.shape, dtype) if checks.traced(x) else np.asarray(x, dtype)

    def in_its_own_thread(inputs: Any, x64: bool) -> _T:
        with jax.enable_x64(x64), jax.default_device(device):
            return check(inputs)

    inputs = jax.tree.map(concrete, keys_as_words(inputs))
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(in_its_own_thread, inputs, jax.enable_x64.value).result()


def verify(stages: Stages, job: Job, policy: Policy, lanes: int) -> None:
    """Raise `Unsupported` if the kernel is not to be used."""
    if lanes not in stages.verified:
        cpu = jax.local_devices(backend="cpu")[0]
        outside_any_trace(lambda given: _verify(stages, lanes, *given), (job, policy), cpu)
        stages.verified.add(lanes)
