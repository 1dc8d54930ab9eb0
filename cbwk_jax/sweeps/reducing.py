"""Reducing a batch to each trial's totals, and the curves' sums over the finite trials.

A GPU takes those sums itself, since a batch's curves are too large to copy and gather.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.benchmarks.met import solve_met
from cbwk_jax.benchmarks.programs import Solution
from cbwk_jax.engine.job import Job, env_records
from cbwk_jax.engine.results import Outcome, curve_rounds
from cbwk_jax.runners import devices as placing
from cbwk_jax.runners.choice import Runner
from cbwk_jax.sweeps.dataset import (
    FINAL,
    PER_TRIAL,
    RECORDED,
    REFERENCE_TRIALS,
    Batch,
    reference_points,
)
from cbwk_jax.types import Constraints

# The benchmark, the constraints, and a dict whose keys name what the env records.
Given = tuple[Solution | None, Constraints | None, dict[str, None]]


def _per_trial(outcome: Outcome, given: Given) -> dict[str, Any]:
    kept = {name: getattr(outcome, name) for name in (*PER_TRIAL, "violation")}
    recorded = outcome.curve.recorded or {}
    kept |= {f"{FINAL}{name}": recorded[name][:, :, :, -1] for name in given[2]}
    return {name: values for name, values in kept.items() if values is not None}


def _averaged(outcome: Outcome, given: Given, horizon: int) -> dict[str, Any]:
    (fluid, constraints, _), curves, k = given, dict(vars(outcome.curve)), outcome.spent.shape[-1]
    if constraints is None:
        del curves["violation"]
    for name in ("prices", "queue") if constraints else ():
        curves[name], curves[f"constraint_{name}"] = curves[name][..., :k], curves[name][..., k:]
    series = {f"{RECORDED}{name}": x for name, x in (curves.pop("recorded") or {}).items()}
    series |= {f"curve_{name}": values for name, values in curves.items()}
    series["pulls"] = outcome.pulls
    if fluid is not None:
        even = fluid.value[..., None] * (curve_rounds(horizon) / horizon)
        best = even if fluid.path is None else fluid.path
        if constraints and constraints.minimized:
            series["curve_regret"] = outcome.curve.spent[..., constraints.minimized - 1] - best
        else:
            series["curve_regret"] = best - outcome.curve.reward
    return series


def _reference(outcome: Outcome, trials: Any, horizon: int) -> list[Any]:
    curve = outcome.curve
    series = curve.reward[..., None], curve.spent, curve.prices, curve.queue
    return [values[:, :, trials][:, :, :, reference_points(horizon)] for values in series]


def _on_host(outcome: Outcome, given: Given, horizon: int) -> Batch:
    # Copies, or each would keep the whole of the device's output alive.
    batch = {name: values.copy() for name, values in _per_trial(outcome, given).items()}
    batch["reference"] = np.concatenate(
        _reference(outcome, slice(REFERENCE_TRIALS), horizon), axis=4
    )
    for name, values in _averaged(outcome, given, horizon).items():
        values = values.astype(np.float64)
        values[~batch["finite"]] = 0
        batch[f"{name}_sum"] = values.sum(axis=2)
        batch[f"{name}_squares"] = np.square(values, out=values).sum(axis=2)
    return batch


def _centred_sums(values: Array, counted: Array) -> tuple[Array, ...]:
    """n, a centre c, Σ(x − c) and Σ(x − c)². In float32, Σx² would lose a small spread."""
    counted = jnp.expand_dims(counted, range(3, values.ndim))
    values, n = values.astype(float), counted.sum(axis=2, keepdims=True)
    centre = values.sum(axis=2, keepdims=True, where=counted) / jnp.maximum(n, 1)
    offsets = jnp.where(counted, values - centre, 0)
    return n, centre, *(x.sum(axis=2, keepdims=True) for x in (offsets, offsets**2))


def on_one_device(
    outcome: Outcome, trials: Array, is_wanted: Array, given: Given, horizon: int
) -> tuple[Any, Any]:
    """The totals of this device's trials, and its share of the sums and the reference curves."""
    fluid = jax.tree.map(lambda x: x[:, trials], given[0])
    series = _averaged(outcome, (fluid, *given[1:]), horizon)
    sums = {name: _centred_sums(x, outcome.finite & is_wanted) for name, x in series.items()}
    slots = jnp.clip(jnp.arange(REFERENCE_TRIALS) - trials[0], 0, len(trials) - 1)
    is_here = is_wanted[slots] & (trials[slots] == jnp.arange(REFERENCE_TRIALS))
    reference = jnp.concatenate(_reference(outcome, slots, horizon), axis=4)
    reference = jnp.where(is_here[:, None, None], reference, 0)[:, :, None]
    return _per_trial(outcome, given), (sums, reference)


def play_reduced(runner: Runner, job: Job, n: int, fluid: Solution | None) -> Batch:
    rest = job.env.spec.constraints, dict.fromkeys(env_records(job))
    if runner.rules.trace:
        outcome: Any = runner.play(job, n)
        engine = "scan" if runner.engine == "scan" else "auto"
        fluid, values = solve_met(job, runner.rules, engine, outcome.trace)
        values = {k: np.where(outcome.finite, x, np.nan) for k, x in values.items()}
        return _on_host(outcome, (fluid, *rest), job.horizon) | values
    if placing.on_cpu(runner.devices):
        return _on_host(runner.play(job, n), (fluid, *rest), job.horizon)
    padded = jax.tree.map(lambda x: x.take(range(job.n_trials), axis=1, mode="clip"), fluid)
    batch, (sums, reference) = runner.play_condensed(job, n, on_one_device, (padded, *rest))
    batch["reference"] = reference.sum(axis=2)[:, :, :n]
    for name, parts in sums.items():
        count, centre, first, second = (part.astype(np.float64) for part in parts)
        batch[f"{name}_sum"] = (count * centre + first).sum(axis=2)
        batch[f"{name}_squares"] = (count * centre**2 + 2 * centre * first + second).sum(axis=2)
    return batch
