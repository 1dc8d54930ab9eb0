"""Which engine plays a job, and playing it there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from cbwk_jax import _checks
from cbwk_jax.engine import devices as placing
from cbwk_jax.engine import legs, scan
from cbwk_jax.engine.fused import Run, Stages
from cbwk_jax.engine.host import Work, across_processes, is_tracing
from cbwk_jax.engine.job import Job, Rules, bytes_per_trial
from cbwk_jax.engine.results import Outcome
from cbwk_jax.engine.stages import Column, abstract
from cbwk_jax.engine.threads import usable_cores
from cbwk_jax.kernel import Unsupported
from cbwk_jax.types import Policy

ENGINES = ("auto", "kernel", "scan")
# XLA fills its vectors from within one run, if that has large matrix products.
_FEW_RUNS, _PRODUCTS_PER_IDLE_RUN = 4, 40_000
_T = TypeVar("_T")


def try_kernel(
    engine: str, devices: Sequence[Any], inputs: Any, make: Callable[[], _T]
) -> _T | None:
    """What `make` compiles, or None for the scan. `"kernel"` raises ValueError instead."""
    if _checks.choice("engine", engine, ENGINES) == "scan":
        return None
    debugging = jax.config.values["jax_disable_jit"] or jax.debug_nans.value or jax.debug_infs.value
    if debugging and engine == "auto":
        return None
    try:
        if not placing.on_cpu(devices):
            raise Unsupported(f"the kernel runs on CPUs, and the devices are {devices[0].platform}")
        if placing.spans_processes(devices) and is_tracing(inputs):
            raise Unsupported("the kernel cannot span processes from inside jit or vmap")
        if any(isinstance(x, jax.interpreters.ad.JVPTracer) for x in jax.tree.leaves(inputs)):
            raise Unsupported("the kernel has no derivatives")
        return make()
    except Unsupported as error:
        if engine == "kernel":
            raise ValueError(f'{error}. engine="scan" takes any JAX code') from None
        return None


def job_columns(job: Job, grid: tuple[int, ...], first: int) -> list[Any]:
    """The env, budgets, seed and trial's number, over a grid that ends in (budget, trial).

    The job's leaves start with the axes of a caller's `vmap`, as the grid does.
    """
    n_batch = job.seed.ndim
    own = tuple(range(n_batch, len(grid)))
    env, seed = jax.tree.map(
        lambda x: Column.over(grid, np.expand_dims(x, own)), (job.env, job.seed)
    )
    budgets = np.expand_dims(job.budgets, (*own[:-2], own[-1]))
    trials = np.expand_dims(job.first_trial, own) + np.arange(
        first, first + grid[-1], dtype=np.uint32
    )
    return [
        env,
        Column.over(grid, budgets, varies=True),
        seed,
        Column.over(grid, trials, varies=True),
    ]


@dataclass(frozen=True)
class Player:
    """A policy, or a stack of its variants, on an engine. Without `stages` that is the scan."""

    policy: Policy
    rules: Rules
    devices: tuple[Any, ...]
    bytes_per_trial: int
    stages: Stages | None

    @property
    def engine(self) -> str:
        return "kernel" if self.stages else "scan"

    @property
    def n_variants(self) -> int:
        return len(jax.tree.leaves(self.policy)[0]) if self.rules.stacked else 1

    @property
    def block(self) -> int:
        """The most trials that a device should scan side by side."""
        return placing.largest_block(self.bytes_per_trial, self.devices)

    def play(self, job: Job, n_wanted: int) -> Outcome:
        """The job's first `n_wanted` trials, as `[variant, budget, trial, ...]`."""

        def by_scan(inputs: tuple[Job, Policy]) -> Outcome:
            return scan.simulate(*inputs, n_wanted, self.rules, self.block, self.devices)

        if (stages := self.stages) is None:
            return by_scan((job, self.policy))
        # XLA may wait for ever if another thread calls it while it is calling us.
        n_threads = 0 if stages.calls_xla and is_tracing(job, self.policy) else usable_cores()
        shape = self.n_variants, len(job.budgets)

        def by_kernel(inputs: tuple[Job, Policy], batch: tuple[int, ...]) -> Outcome:
            def play_trials(first: int, n: int) -> Outcome:
                grid = (*batch, *shape, n)
                env, *numbers = job_columns(inputs[0], grid, first)
                missing = tuple(range(len(batch) + self.rules.stacked, len(grid)))
                policy = jax.tree.map(
                    lambda x: Column.over(grid, np.expand_dims(x, missing)), inputs[1]
                )
                return legs.play(
                    stages, Run(env, policy, *numbers), grid, self.bytes_per_trial, n_threads
                )

            return across_processes(play_trials, n_wanted, self.devices, axis=2)

        results = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*shape, n_wanted, *x.shape), x.dtype), stages.outcome()
        )
        return Work(by_kernel, by_scan, results)((job, self.policy))


def _pays(stages: Stages, n_runs: int, is_traced: bool) -> bool:
    """The scan is faster where the kernel would leave most lanes, or most cores, idle."""
    products = stages.advance.program.products  # type: ignore[union-attr]
    few_large_runs = n_runs <= min(_FEW_RUNS, products // _PRODUCTS_PER_IDLE_RUN)
    return not (few_large_runs or (is_traced and stages.calls_xla))


def choose_player(
    engine: str, job: Job, policy: Policy, rules: Rules, devices: tuple[Any, ...]
) -> Player:
    one = abstract(policy, axes_dropped=rules.stacked)
    size, n_runs = bytes_per_trial(job, one), len(job.budgets) * job.n_trials
    at_once = min(
        placing.largest_block(size, devices) * len(devices), len(job.budgets) * job.n_trials
    )
    _checks.fits_in_memory(
        f"the policy's state at horizon={job.horizon} with {job.env.spec.n_features} features",
        2 * size * at_once,
        "shorten the horizon, or choose an oracle that keeps less",
    )

    def make() -> Stages | None:
        env, word = abstract((job.env, job.seed))
        stages = Stages.of(Run(env, one, abstract(job.budgets, 1), word, word), rules)
        return (
            stages if engine == "kernel" or _pays(stages, n_runs, is_tracing(job, policy)) else None
        )

    return Player(policy, rules, devices, size, try_kernel(engine, devices, (job, policy), make))
