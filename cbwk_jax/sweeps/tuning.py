"""`tune`: a race among a grid's points, on trials that no sweep reports."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cbwk_jax.core import checks
from cbwk_jax.core.intervals import half_width
from cbwk_jax.core.protocols.constraints import USUALLY
from cbwk_jax.engine.job import Job
from cbwk_jax.engine.results import Outcome
from cbwk_jax.sweeps import batches
from cbwk_jax.sweeps.grids import Grid, Tuning, Variant

FIRST_TRIAL = 2**31  # a sweep's own trials end before it
# The share of the trials that each stage reaches, and of the points that may go on from it.
_STAGES = ((1 / 8, 3 / 8), (1 / 4, 3 / 16), (1 / 2, 3 / 32), (1, 0))
_FINALISTS = 4  # a stage may keep this many points, whatever its share
_LEAST_TRIALS = 4


def tune(grid: Grid, *, n_trials: int = 128) -> Tuning:
    """Choose the grid's point with the most reward at each budget. Use it in place of a policy.

    It works in `sweep`, and in `study`, which tunes each cell. The points are compared on separate
    trials, which are not reported. After an eighth, a quarter and half of those, the points that
    are clearly behind or rank low drop out. In the results, `choice` names the winner. `on_edge`
    names the parameters whose best value is the grid's least or greatest, and a warning says so.

    With constraints, every point plays all the trials. The best objective wins among those that
    meet the constraints in 95% of them, or if none does, the point that comes closest. Under
    `stop="never"` the budgets count as constraints here.

    Args:
        grid: From `grid`.
        n_trials: The number of trials on which the last remaining points are compared.

    Examples:
        >>> import cbwk_jax as cb
        >>> def make(v_scale):
        ...     return cb.policies.aupd(cb.oracles.ridge(), v_scale=v_scale)
        >>> policies = {"aupd": cb.tune(cb.grid(make, v_scale=[0.1, 0.3, 1, 3]))}
    """
    if not isinstance(grid, Grid):
        raise TypeError(f"tune takes what grid(make, ...) returns, got {type(grid).__name__}")
    return Tuning(grid, checks.count("n_trials", n_trials))


def contenders(rewards: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` of the best rows of `[point, trial]` that do not significantly trail the first.

    A point that went non-finite is dropped.
    """
    means = rewards.mean(axis=1)
    ranked = np.argsort(-means, kind="stable")[: min(most, np.isfinite(means).sum())]
    if len(ranked) < 2:
        return ranked
    leads = rewards[ranked[0]] - rewards[ranked]
    is_close = leads.mean(axis=1) <= half_width(leads.std(axis=1, ddof=1), rewards.shape[1])
    # Points with equal rewards in every trial so far are probably equivalent, so keep only one.
    is_first_of_its_kind = np.isin(range(len(ranked)), np.unique(leads, True, axis=0)[1])
    return ranked[is_close & is_first_of_its_kind]


def race(
    play: Callable[[np.ndarray, int, int], np.ndarray], n_points: int, n_trials: int
) -> int | None:
    """The winner, if any. `play(points, start, stop)` gives their rewards `[point, trial]`."""
    alive, rewards = np.arange(n_points), np.zeros((n_points, 0))
    for reached, going_on in _STAGES:
        start = rewards.shape[1]
        stop = min(max(math.ceil(reached * n_trials), _LEAST_TRIALS), n_trials)
        if len(alive) > 1 and start < stop:
            rewards = np.hstack([rewards, play(alive, start, stop)])
            most = 1 if stop == n_trials else max(int(going_on * n_points), _FINALISTS)
            kept = np.sort(contenders(rewards, most))
            alive, rewards = alive[kept], rewards[kept]
    return int(alive[0]) if len(alive) else None


def best_within(gains: np.ndarray, violations: np.ndarray) -> int | None:
    """The point that gains most among those that meet the constraints, or else comes closest.

    `gains` are `[point, trial]`, and `violations` are `[point, trial, C]`, on a common scale.
    """
    worst, means = violations.max(axis=2), gains.mean(axis=1)
    met = (worst == 0).mean(axis=1)
    shortfall = np.where(met >= USUALLY, 0, worst.mean(axis=1))
    ranked = np.lexsort((-means, shortfall, met < USUALLY))
    return next((int(point) for point in ranked if np.isfinite(means[point])), None)


def _gains_and_violations(job: Job, stop: str, outcome: Outcome) -> np.ndarray:
    """`[point, trial, 1 + C]`. Under `stop="never"`, overspending is a violation too."""
    spec, ends = job.env.spec, (outcome.reward[..., None], outcome.spent, outcome.violation)
    reward, spent, violation = jax.tree.map(lambda x: np.array(x[:, 0], float), ends)
    sums = np.concatenate([reward, spent], axis=2)
    parts, scales = [reward], np.asarray(spec.scales)
    if constraints := spec.constraints:
        own = scales[[row.outcome for row in constraints.rows]]
        parts = [constraints.gain(sums.T).T[..., None], violation / own]
    if stop == "never":
        parts.append(np.maximum(spent - job.budgets[0], 0) / scales[1:])
    return np.concatenate(parts, axis=2)


def _scores(
    points: list[Variant], job: Job, stop: str, devices: tuple[Any, ...], engine: str
) -> np.ndarray:
    """`_gains_and_violations` for a job of one budget, in batches of bounded memory."""
    rows = []
    engines = {point.name: engine for point in points}
    for runner in batches.runners_of(points, job, job.rules(stop), devices, engines):
        size = batches.default_batch_size(job, [runner], devices)
        parts = (
            runner.play(
                replace(job, first_trial=job.first_trial + np.uint32(i), n_trials=size),
                min(size, job.n_trials - i),
            )
            for i in range(0, job.n_trials, size)
        )
        rows.append(np.concatenate([_gains_and_violations(job, stop, x) for x in parts], axis=1))
    return np.concatenate(rows)


def _winner(variant: Variant, job: Job, stop: str, devices: tuple[Any, ...], engine: str) -> int:
    """The index in the grid of the best point, for a job of one budget."""
    assert variant.tuning
    points, n_trials = variant.candidates, variant.tuning.n_trials

    def play(alive: np.ndarray, start: int, end: int) -> np.ndarray:
        first: Any = np.uint32(FIRST_TRIAL + start)
        heat = replace(job, first_trial=first, n_trials=end - start)
        return _scores([points[i] for i in alive], heat, stop, devices, engine)

    if job.env.spec.constraints or stop == "never":
        scores = play(np.arange(len(points)), 0, n_trials)
        winner = best_within(scores[..., 0], scores[..., 1:])
    else:
        winner = race(lambda *heat: play(*heat)[..., 0], len(points), n_trials)
    if winner is None:
        raise ValueError(
            f"every point of {variant.name!r} went non-finite at budget {job.budgets[0].tolist()}"
        )
    return winner


def _edges(point: dict[str, Any], points: list[dict[str, Any]]) -> list[str]:
    """The numeric parameters in which this point is the least or the greatest of several."""
    axes = {key: {other[key] for other in points} for key in point}
    return [
        key
        for key, values in axes.items()
        if len(values) > 1
        and not any(isinstance(value, str | bool) for value in values)
        and point[key] in (min(values), max(values))
    ]


def choices(
    variant: Variant, job: Job, stop: str, devices: tuple[Any, ...], engine: str
) -> list[dict[str, Any]]:
    """The choice at each budget, as the manifest keeps it."""
    jobs = (replace(job, budgets=amounts[None]) for amounts in job.budgets)
    places = [_winner(variant, one, stop, devices, engine) for one in jobs]
    points = [candidate.parameters for candidate in variant.candidates]
    return [{"place": i, "point": points[i], "edges": _edges(points[i], points)} for i in places]
