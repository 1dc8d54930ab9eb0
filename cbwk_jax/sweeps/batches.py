"""How a sweep is cut into batches, and playing one."""

from __future__ import annotations

import importlib.metadata
import itertools
import json
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cbwk_jax.benchmarks import met
from cbwk_jax.benchmarks.kinds import BenchmarkSpec
from cbwk_jax.benchmarks.programs import Solution
from cbwk_jax.benchmarks.solving import mean_outcomes, solve
from cbwk_jax.core.protocols.environment import reacts
from cbwk_jax.core.version import VERSION
from cbwk_jax.engine.job import Job, Rules
from cbwk_jax.runners import devices as placing
from cbwk_jax.runners.choice import Runner, choose_runner
from cbwk_jax.sweeps.dataset import RECORDED, Batch
from cbwk_jax.sweeps.grids import Variant, stack_alike
from cbwk_jax.sweeps.reducing import play_reduced
from cbwk_jax.types import Policy

# One runner for policies that share a `vmap`, or one for each budget of a tuned policy.
Entry = list[Runner]
# The scan's blocks are sized to the device, so this many rounds of one take a few seconds.
_BLOCK_ROUNDS = 2**14
_MOST_BLOCKS = {True: 16, False: 1}  # by whether on a CPU; bounds the curves in memory
# The kernel touches this many bytes in a few seconds. Too few runs would leave SIMD lanes idle.
_KERNEL_BYTES, _KERNEL_RUNS = 2**36, (256, 8192)
_MET_BYTES = 2**27  # of the rounds that a batch keeps, for regret in a world that reacts


def runners_of(
    variants: list[Variant],
    job: Job,
    rules: Rules,
    devices: tuple[Any, ...],
    engines: dict[str, str],
) -> list[Runner]:
    """A runner for each group of variants that share a `vmap`, on its first variant's engine."""
    runners = []
    for members, policy in stack_alike(variants):
        own = replace(rules, stacked=len(members) > 1)
        runners.append(choose_runner(engines[members[0].name], job, policy, own, devices))
    return runners


def _play_entry(entry: Entry, job: Job, n: int, fluid: Solution | None) -> Batch:
    if len(entry) == 1:
        return play_reduced(entry[0], job, n, fluid)
    parts = []
    for i, runner in enumerate(entry):
        own = jax.tree.map(operator.itemgetter(slice(i, i + 1)), fluid)
        parts.append(play_reduced(runner, replace(job, budgets=job.budgets[i : i + 1]), n, own))
    return _joined(parts, axis=1)


def _joined(parts: list[Batch], axis: int) -> Batch:
    """Concatenate the parts. A policy gets NaN for a value that only other policies record."""
    joined = {}
    for name, like in {name: x for part in parts for name, x in part.items()}.items():
        if len({part[name].shape[2:] for part in parts if name in part}) > 1:
            own = name.removeprefix(RECORDED).rpartition("_")[0]
            raise ValueError(f"the policies record {own!r} in different shapes; rename one of them")
        each = [
            part[name]
            if name in part
            else np.full(part["reward"].shape[:2] + like.shape[2:], np.nan)
            for part in parts
        ]
        joined[name] = np.concatenate(each, axis)
    return joined


def _tuned_entry(
    chosen: list[Policy], job: Job, rules: Rules, devices: tuple[Any, ...], engine: str
) -> Entry:
    """A manifest names one engine for a policy, so all budgets use the scan if any does."""
    one = replace(job, budgets=job.budgets[:1])
    runners = [choose_runner(engine, one, policy, rules, devices) for policy in chosen]
    if len({runner.engine for runner in runners}) > 1:
        return _tuned_entry(chosen, job, rules, devices, "scan")
    return runners


def entries_of(
    variants: list[Variant],
    choices: dict[str, list[dict[str, Any]]],
    job: Job,
    rules: Rules,
    devices: tuple[Any, ...],
    engines: dict[str, str],
) -> list[Entry]:
    entries = []
    for _, group in itertools.groupby(variants, lambda variant: variant.family):
        first = (family := list(group))[0]
        if first.tuning:
            chosen = [first.tuning.grid.chosen(choice)[1] for choice in choices[first.name]]
            entries.append(_tuned_entry(chosen, job, rules, devices, engines[first.name]))
        else:
            entries += ([runner] for runner in runners_of(family, job, rules, devices, engines))
    return entries


def default_batch_size(job: Job, runners: list[Runner], devices: tuple[Any, ...]) -> int:
    """Trials per batch. No timing or thread count enters, so that a resume gets the same size."""
    runs = [runner.n_variants * len(job.budgets) for runner in runners]
    if all(runner.stages for runner in runners):
        touched = sum(n * runner.bytes_per_trial for n, runner in zip(runs, runners, strict=True))
        fewest, most = _KERNEL_RUNS[0] / min(runs), _KERNEL_RUNS[1] / max(runs)
        share = min(max(_KERNEL_BYTES / (touched * job.horizon), fewest), most)
        n_shares = len({device.process_index for device in devices})
    else:
        n_blocks = min(_BLOCK_ROUNDS // job.horizon, _MOST_BLOCKS[placing.on_cpu(devices)])
        trials_per_block = [
            runner.config.block / n for n, runner in zip(runs, runners, strict=True)
        ]
        share = max(n_blocks / sum(1 / n for n in trials_per_block), min(trials_per_block))
        n_shares = len(devices)
    if runners[0].rules.trace:
        share = min(share, _MET_BYTES / (max(runs) * met.bytes_per_run(job)))
    return min(n_shares << round(np.log2(max(share, 1))), job.n_trials)


def missing_ranges(done: list[Batch], n_trials: int, size: int) -> Iterator[tuple[int, int]]:
    start = 0
    for gap_end, next_start in [*(batch["trials"].tolist() for batch in done), (n_trials, 0)]:
        yield from ((i, min(i + size, gap_end)) for i in range(start, gap_end, size))
        start = next_start


def versions() -> dict[str, str]:
    libraries = ("jax", "jaxlib", "llvmlite", "numpy", "optax")
    return {"cbwk-jax": VERSION} | {name: importlib.metadata.version(name) for name in libraries}


def made_by(devices: tuple[Any, ...], corrections: list[str]) -> str:
    listed = ", ".join(map(" ".join, versions().items()))
    device = f"{len({*devices})} x {devices[0].device_kind}"
    return json.dumps({"versions": listed, "device": device, "corrections": corrections})


def play_batch(
    job: Job, entries: list[Entry], start: int, stop: int, benchmark: str | None
) -> Batch:
    """Trials `start` to `stop`, padded to the job's `n_trials` so that nothing compiles again."""
    runners = [entry[0] for entry in entries]
    engine = "scan" if all(runner.engine == "scan" for runner in runners) else "auto"
    devices, rule = runners[0].devices, runners[0].rules.stop
    job = replace(job, first_trial=np.uint32(start))  # type: ignore[arg-type]
    fluid = None
    if benchmark and not reacts(job.env):
        padded = solve(job, BenchmarkSpec.of(benchmark, job, rule), devices, engine)
        fluid = jax.tree.map(lambda x: np.array(x[:, : stop - start]), padded)
    batch = _joined([_play_entry(entry, job, stop - start, fluid) for entry in entries], axis=0)
    known: dict[str, Any] = {
        "trials": np.array([start, stop]),
        "fluid_value": fluid and fluid.value,
    }
    if "met_value" in batch or (fluid and fluid.path is not None):
        known["changing"] = np.array(True)
    if benchmark == "fluid" and start == 0:
        known["arm_means"] = mean_outcomes(job.env, job.horizon)
    return batch | {name: value for name, value in known.items() if value is not None}
