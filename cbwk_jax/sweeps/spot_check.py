"""Whether stored trials come out the same when they are played again.

Rounding may flip a near tie, after which the run diverges. To measure how often that happens, the
trials are played once more in a world whose numbers differ only in their last bits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbwk_jax.engine.job import Job
from cbwk_jax.sweeps.dataset import REFERENCE_TRIALS, Batch, reference_points

_NUDGE = 1 - 2.0**-20
_TOTALS, _PRICES, _FLUID = 1e-5, 1e-3, 2e-4  # relative differences that rounding explains
_SIGMAS = 3.0


def _records(batches: list[Batch], has_curves: bool) -> np.ndarray:
    """`[policy, budget, trial, point, series]`. Without curves, the only point is the end."""
    if has_curves:
        return np.concatenate([batch["reference"] for batch in batches], axis=2)
    ends = [np.concatenate([b["reward"][..., None], b["spent"]], axis=3) for b in batches]
    return np.concatenate(ends, axis=2)[..., None, :]


def _share_diverged(first: np.ndarray, second: np.ndarray, n_totals: int) -> np.ndarray:
    """`[policy, budget, point]`: the share of trials that have diverged by each point."""
    size = np.nan_to_num(abs(first)).max(axis=2, keepdims=True)
    is_total = np.arange(first.shape[-1]) < n_totals
    slack = np.where(is_total, _TOTALS * size, _PRICES * size.max(axis=3, keepdims=True))
    same = np.isclose(first, second, 0, slack, equal_nan=True).all(axis=4)
    return np.logical_or.accumulate(~same, axis=3).mean(axis=2)


def _nudged(job: Job) -> Job:
    def nudge(leaf: Any) -> Any:
        return leaf * _NUDGE if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf

    return replace(job, env=jax.tree.map(nudge, job.env))


def _other_fluid_value(stored: Batch, again: Batch) -> str:
    now = again["fluid_value"][:, : stored["fluid_value"].shape[1]]
    was = stored["fluid_value"][:, : now.shape[1]]
    for at in map(tuple, np.argwhere(~np.isclose(was, now, _FLUID, 0, equal_nan=True))):
        trial = stored["trials"][0] + at[1]
        return f"the fluid value of trial {trial} was {was[at]:.6g} and is now {now[at]:.6g}"
    return ""


def difference(
    stored: list[Batch],
    play: Callable[[Job, int, int], Batch],
    job: Job,
    labels: dict[str, Any],
    is_suspect: bool,
) -> str:
    """Describe how the first stored trials differ when they are replayed, or return "".

    `job.n_trials` is the size of a batch. More trials must diverge than rounding explains, by a
    margin for chance. If `is_suspect`, there is no such margin.
    """
    first = int(stored[0]["trials"][0])
    stored = [
        batch
        for batch in stored[:REFERENCE_TRIALS]
        if batch["trials"][0] < first + REFERENCE_TRIALS
    ]
    has_curves = all("reference" in batch for batch in stored)
    trials = np.concatenate([np.arange(*batch["trials"]) for batch in stored]) - first
    trials = trials[trials < REFERENCE_TRIALS]

    def played(job: Job, n_trials: int = REFERENCE_TRIALS) -> list[Batch]:
        last, size = first + n_trials, job.n_trials
        return [play(job, i, min(i + size, last)) for i in range(first, last, size)]

    again, n_totals = played(job, int(trials[-1]) + 1), 1 + job.env.spec.n_resources
    was = _records(stored, has_curves)[:, :, : len(trials)]
    diverged = _share_diverged(was, _records(again, has_curves)[:, :, trials], n_totals)
    if diverged.any():
        now = again if trials[-1] + 1 == REFERENCE_TRIALS else played(job)
        plain, nudged = (_records(x, has_curves) for x in (now, played(_nudged(job))))
        by_rounding = _share_diverged(plain, nudged, n_totals)
        n, m = len(trials), REFERENCE_TRIALS
        pooled = (n * diverged + m * by_rounding) / (n + m)
        chance = _SIGMAS * np.sqrt(pooled * (1 - pooled) * (1 / n + 1 / m))
        allowed = by_rounding if is_suspect else by_rounding + chance
        for policy, budget, point in np.argwhere(diverged > allowed):
            rounds = labels["rounds"][reference_points(job.horizon)[point] if has_curves else -1]
            amounts = "/".join(f"{x:g}" for x in dict.fromkeys(labels["budgets"][budget]))
            return (
                f"{labels['policies'][policy]!r} now plays otherwise: at budget {amounts}, "
                f"{round(n * diverged[policy, budget, point])} of {n} stored trials differ by "
                f"round {rounds}, which is more than rounding explains"
            )
    return _other_fluid_value(stored[0], again[0]) if "fluid_value" in stored[0] else ""
