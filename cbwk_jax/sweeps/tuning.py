"""Choosing a point of a grid by a race, or of a space by a search, on trials of its own."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from cbwk_jax.core.intervals import half_width
from cbwk_jax.core.protocols.constraints import USUALLY
from cbwk_jax.engine.job import Job
from cbwk_jax.engine.results import Outcome
from cbwk_jax.runners.choice import choose_runner
from cbwk_jax.sweeps import batches
from cbwk_jax.sweeps.evolution import Population, evolve, usual_runs
from cbwk_jax.sweeps.grids import Variant
from cbwk_jax.sweeps.spaces import Space

FIRST_TRIAL = 2**31  # a sweep's own trials end before it
# The share of the trials that each stage reaches, and of the points that may go on from it.
_STAGES = ((1 / 8, 3 / 8), (1 / 4, 3 / 16), (1 / 2, 3 / 32), (1, 0))
_FINALISTS = 4  # a stage may keep this many points, whatever its share
_LEAST_TRIALS = 4
# A search ends on the edge of the constraints, where a share of 95% would often be luck.
_SURELY = 0.98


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


def ranks(gains: np.ndarray, violations: np.ndarray, share: float) -> np.ndarray:
    """Each point's rank from 0, which equal points share. Those that went non-finite come last.

    The points that meet the constraints in this `share` of the trials come first, by their gain.
    The others follow by how far they miss. `gains` are `[point, trial]`, and `violations` are
    `[point, trial, C]`, on a common scale.
    """
    worst, means = violations.max(axis=2, initial=0), gains.mean(axis=1)
    shortfall = np.where((worst == 0).mean(axis=1) >= share, 0, worst.mean(axis=1))
    keys = np.where(np.isfinite(means)[:, None], np.c_[shortfall, -means], np.inf)
    return np.unique(keys, return_inverse=True, axis=0)[1]


def best_within(gains: np.ndarray, violations: np.ndarray, share: float = USUALLY) -> int | None:
    """The point that gains most among those that meet the constraints, or else comes closest."""
    best = int(ranks(gains, violations, share).argmin())
    return best if np.isfinite(gains[best].mean()) else None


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


@dataclass(frozen=True)
class Tuner:
    """Tunes a `variant` for a `job` of one budget. Each batch of runs adds a row of `history`."""

    variant: Variant
    job: Job
    stop: str
    devices: tuple[Any, ...]
    engine: str
    progress: bool
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def _is_constrained(self) -> bool:
        return bool(self.job.env.spec.constraints) or self.stop == "never"

    def _trials(self, start: int, end: int) -> Job:
        first: Any = np.uint32(FIRST_TRIAL + start)
        return replace(self.job, first_trial=first, n_trials=end - start)

    def _note(self, scores: np.ndarray) -> np.ndarray:
        is_finite, constraints = np.isfinite(scores[..., 0]), self.job.env.spec.constraints
        kept = scores[is_finite] if is_finite.any() else np.full_like(scores[0], np.nan)
        runs = is_finite.size + (self.history[-1]["runs"] if self.history else 0)
        row = {"runs": runs, "reward": kept[:, 0].mean()}
        if constraints and constraints.minimized:
            row["spent"] = -row.pop("reward")
        if self._is_constrained:
            row["met"] = (kept[:, 1:] == 0).all(axis=1).mean()
        self.history.append(row | {"flagged": (~is_finite).sum()})
        return scores

    def _scores(self, points: list[Variant], job: Job) -> np.ndarray:
        """`_gains_and_violations` of these points, in batches of bounded memory."""
        rows, engines = [], {point.name: self.engine for point in points}
        for runner in batches.runners_of(points, job, job.rules(self.stop), self.devices, engines):
            size = batches.default_batch_size(job, [runner], self.devices)
            parts = (
                runner.play(
                    replace(job, first_trial=job.first_trial + np.uint32(i), n_trials=size),
                    min(size, job.n_trials - i),
                )
                for i in range(0, job.n_trials, size)
            )
            rows.append(np.hstack([_gains_and_violations(job, self.stop, x) for x in parts]))
        return self._note(np.concatenate(rows))

    def _found(self, winner: int | None) -> int:
        if winner is None:
            name, budget = self.variant.name, self.job.budgets[0].tolist()
            raise ValueError(f"every point of {name!r} went non-finite at budget {budget}")
        return winner

    def _of_grid(self, n_trials: int) -> dict[str, Any]:
        points = self.variant.candidates

        def play(alive: np.ndarray, start: int, end: int) -> np.ndarray:
            return self._scores([points[i] for i in alive], self._trials(start, end))

        if self._is_constrained:
            scores = play(np.arange(len(points)), 0, n_trials)
            winner = best_within(scores[..., 0], scores[..., 1:])
        else:
            winner = race(lambda *heat: play(*heat)[..., 0], len(points), n_trials)
        place, named = self._found(winner), [point.parameters for point in points]
        return {"place": place, "point": named[place], "edges": _edges(named[place], named)}

    def _searched(self, space: Space, n_runs: int) -> np.ndarray:
        """The position of the best policy. All batches have one shape, and compile once."""
        population = Population.of(len(space.start), n_runs, self._is_constrained)
        n, n_members, n_batches = population.trials, 2 * population.pairs, population.generations
        stacked = space.stacking()
        stack = stacked(np.tile(space.start, (n_members, 1)))
        rules = self.job.rules(self.stop, stacked=True)
        runner = choose_runner(self.engine, self._trials(0, n), stack, rules, self.devices)

        def play(positions: np.ndarray, batch: int) -> np.ndarray:
            members = replace(runner, policy=jax.device_get(stacked(positions)))
            outcome = members.play(self._trials(batch * n, batch * n + n), n)
            bar.update(n * n_members)
            return self._note(_gains_and_violations(self.job, self.stop, outcome))

        def ranked(positions: np.ndarray, generation: int) -> np.ndarray:
            scores = play(positions, generation)
            return ranks(scores[..., 0], scores[..., 1:], _SURELY)

        # The centre may miss a constraint, so then the last members are compared on more trials.
        n_last = max(n_batches // 4, 1) if self._is_constrained else 1
        search = population._replace(generations=max(n_batches - n_last, 1))
        with self._bar((search.generations + n_last) * n * n_members) as bar:
            last = evolve(ranked, space, search, int(self.job.seed))[:n_members]
            scores = np.hstack([play(last, search.generations + i) for i in range(n_last)])
        if not self._is_constrained and np.isfinite(scores[0]).all():
            return last[0]
        return last[self._found(best_within(scores[..., 0], scores[..., 1:], _SURELY))]

    def _bar(self, n_runs: int) -> Any:
        from tqdm import tqdm

        name = f"tuning {self.variant.name}"
        return tqdm(desc=name, total=n_runs, unit="run", leave=False, disable=not self.progress)

    def _of_space(self, space: Space, n_runs: int) -> dict[str, Any]:
        position = self._searched(space, n_runs)
        found = space.parameters(position)
        point = {name: value for name, value in found.items() if isinstance(value, float)}
        arrays = jax.tree.leaves_with_path({x: found[x] for x in found if x not in point})
        weights = {
            keystr(path, simple=True, separator="."): np.asarray(x).tolist() for path, x in arrays
        }
        chosen = {"position": position.tolist(), "point": point, "edges": space.edges(position)}
        return chosen | ({"weights": weights} if weights else {})

    def choice(self) -> dict[str, Any]:
        """The best point, as the manifest keeps it."""
        assert (tuning := self.variant.tuning)
        if not isinstance(space := tuning.grid, Space):
            assert tuning.n_trials
            return self._of_grid(tuning.n_trials)
        return self._of_space(
            space, tuning.n_trials or usual_runs(len(space.start), self._is_constrained)
        )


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


def choices(variant: Variant, job: Job, *how: Any) -> list[dict[str, Any]]:
    """The choice at each budget. `how` holds the other arguments of a `Tuner`."""
    return [Tuner(variant, replace(job, budgets=x[None]), *how).choice() for x in job.budgets]
