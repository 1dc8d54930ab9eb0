"""Choosing the engine for a job, and playing the job on it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import abstract
from cbwk_jax.engine.edits import notice_policy_edits
from cbwk_jax.engine.job import Job, Rules, bytes_per_trial
from cbwk_jax.engine.results import Outcome
from cbwk_jax.kernel import KernelFault, Refused, Unsupported
from cbwk_jax.runners import devices as placing
from cbwk_jax.runners.cpu import chunks
from cbwk_jax.runners.cpu.fused import Run, Stages
from cbwk_jax.runners.cpu.stages import stacked, threads_for
from cbwk_jax.runners.cpu.verification import verify
from cbwk_jax.runners.gpu.card_check import verify_on_card
from cbwk_jax.runners.gpu.kernel_blocks import KernelBlock, KernelOrScanBlock, Segment
from cbwk_jax.runners.gpu.scan_blocks import GpuBlock
from cbwk_jax.runners.host import Work, across_processes, is_tracing
from cbwk_jax.runners.scan import blocks
from cbwk_jax.types import Policy

ENGINES = ("auto", "kernel", "scan")
_T = TypeVar("_T")


def try_kernel(
    engine: str, devices: Sequence[Any], inputs: Any, make: Callable[[], _T]
) -> _T | None:
    """The result of `make`, or None if the scan is to play. `"kernel"` raises instead of None."""
    if checks.choice("engine", engine, ENGINES) == "scan":
        return None
    if placing.is_debugging() and engine == "auto":
        return None
    try:
        if placing.on_cpu(devices) and placing.spans_processes(devices) and is_tracing(inputs):
            raise Unsupported("the kernel cannot span processes from inside jit or vmap")
        if any(isinstance(x, jax.interpreters.ad.JVPTracer) for x in jax.tree.leaves(inputs)):
            raise Unsupported("the kernel has no derivatives")
        return make()
    except Unsupported as error:
        if engine == "kernel":
            raise ValueError(f'{error}. engine="scan" takes any JAX code') from None
        if isinstance(error, KernelFault):
            warnings.warn(f"{error}, so the scan plays instead; please report this", stacklevel=4)
        elif isinstance(error, Refused):
            slower = "The scan plays instead, and is often ten times slower"
            warnings.warn(f'{error}. {slower}. engine="scan" is silent', stacklevel=4)
        return None


@dataclass(frozen=True)
class Runner:
    """A policy, or a stack of its variants, with the engine that was chosen for it.

    `stages` holds the CPU's kernel. If it is None, XLA drives the devices as `config` says.
    """

    policy: Policy
    rules: Rules
    devices: tuple[Any, ...]
    bytes_per_trial: int
    config: blocks.ScanConfig
    stages: Stages | None = None

    @property
    def engine(self) -> str:
        return "kernel" if self.stages or self.config.kernel else "scan"

    @property
    def n_variants(self) -> int:
        return len(jax.tree.leaves(self.policy)[0]) if self.rules.stacked else 1

    def play(self, job: Job, n_wanted: int) -> Outcome:
        """The job's first `n_wanted` trials, as `[variant, budget, trial, ...]`."""
        if self.stages is None:
            return self.play_condensed(job, n_wanted)[0]
        # XLA may deadlock if another thread calls it during one of its callbacks.
        is_alone = self.stages.calls_xla and is_tracing(job, self.policy)
        n_threads = 0 if is_alone else threads_for(self.bytes_per_trial)
        shape = self.n_variants, len(job.budgets), n_wanted

        def by_scan(inputs: tuple[Job, Policy]) -> Outcome:
            scan = replace(self, policy=inputs[1], stages=None)
            return replace(scan.play(inputs[0], n_wanted), by_scan=jnp.ones(shape, bool))

        def by_kernel(inputs: tuple[Job, Policy], batch: tuple[int, ...]) -> Outcome:
            play_trials = partial(self._play_in_lanes, *inputs, batch, n_threads)
            outcome = across_processes(play_trials, n_wanted, self.devices, axis=2)
            return replace(outcome, by_scan=np.zeros(outcome.finite.shape, bool))

        one = self.stages.outcome()
        results = stacked(shape, replace(one, by_scan=one.finite))
        return Work(by_kernel, by_scan, results)((job, self.policy))

    def play_condensed(self, job: Job, n_wanted: int, *condensing: Any) -> tuple[Any, Any]:
        """`blocks.simulate`, with its `condense` and `given`. It never uses the CPU's kernel."""
        how = self.rules, self.config, self.devices
        return blocks.simulate(job, self.policy, n_wanted, *how, *condensing)

    def _play_in_lanes(
        self, job: Job, policy: Policy, batch: tuple[int, ...], n_threads: int, first: int, n: int
    ) -> Outcome:
        grid = (*batch, self.n_variants, job.budgets.shape[-2], n)
        runs = chunks.run_columns(job, policy, grid, first, self.rules.stacked)
        return chunks.play(self.stages, runs, grid, self.bytes_per_trial, n_threads)  # type: ignore[arg-type]


def _on_gpu_kernel(
    runner: Runner, segment: Segment, engine: str, job: Job, runs_at_once: int
) -> Runner | None:
    if engine == "auto" and segment.has_trees:
        return None  # the scan was measured to be faster
    kind = KernelOrScanBlock if engine == "auto" and is_tracing(job, runner.policy) else KernelBlock
    kernel = segment.program.kernel(runs_at_once)
    card = next(x for x in runner.devices if x.process_index == jax.process_index())
    verify_on_card(segment, kernel, job, runner.policy, card, runner.config.block)
    return replace(runner, config=runner.config._replace(kind=kind, kernel=kernel))


def choose_runner(
    engine: str, job: Job, policy: Policy, rules: Rules, devices: tuple[Any, ...]
) -> Runner:
    one = abstract(policy, axes_dropped=rules.stacked)
    notice_policy_edits(one, replace(job.problem, stop=rules.stop))
    n_bytes, on_cpu = bytes_per_trial(job, one), placing.on_cpu(devices)
    block = placing.largest_block(n_bytes, devices)
    config = blocks.ScanConfig(blocks.Block, block)
    if not on_cpu:
        config = blocks.ScanConfig(GpuBlock, block, placing.card_room(devices))
    runner = Runner(policy, rules, devices, n_bytes, config)
    n_runs = runner.n_variants * len(job.budgets) * job.n_trials
    runs_at_once = min(block, math.ceil(n_runs / len(devices)))
    checks.fits_in_memory(
        f"the policy's state at horizon={job.horizon} with {job.env.spec.n_features} features",
        "shorten the horizon, or choose an oracle that keeps less",
        on_each=2 * n_bytes * runs_at_once,
        devices=devices,
    )

    def make() -> Runner | None:
        env, word = abstract((job.env, job.seed))
        run = Run(env, one, abstract(job.budgets, 1), word, word)
        if not on_cpu:
            return _on_gpu_kernel(runner, Segment.of(run, rules), engine, job, runs_at_once)
        stages = Stages.of(run, rules)
        if engine == "auto" and stages.calls_xla and is_tracing(job, policy):
            return None  # the kernel would be limited to one thread
        verify(stages, job, policy, chunks.lanes_for(stages, n_runs, threads_for(n_bytes)))
        return replace(runner, stages=stages)

    return try_kernel(engine, devices, (job, policy), make) or runner
