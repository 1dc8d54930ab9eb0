"""A doubly robust estimate (Dudík, Langford and Li 2011), for a policy that never changes.

Its rounds are then independent, so its totals follow from one round's distribution. The rows where
it agrees with the log, weighted by 1/p, stand for that; all rows then correct its mean.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.arrays import abstract
from cbwk_jax.core.dependence import sources
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.summaries import half_width
from cbwk_jax.data.logs import Log
from cbwk_jax.engine.in_place import bound, on_host
from cbwk_jax.engine.ledger import overdraws
from cbwk_jax.engine.stages import cached_like_jit
from cbwk_jax.engine.steps import decide
from cbwk_jax.offline.estimates import INVALID, Answer, Contexts, UnanswerableError, weights_fault
from cbwk_jax.types import Budget, Feedback, Policy, Problem

FEWEST_ROWS = 200  # effective ones, below which skewed outcomes are not covered
_FOLDS, _PENALTY = 5, 10.0
_DRAWN_ROUNDS, _FEWEST_RUNS, _MOST_RUNS = 10**6, 200, 20_000
_CHUNK = 2**16


@cached_like_jit
def _changes(shapes: tuple[Policy, Problem, Contexts], _: None) -> bool:
    """Whether its arm may depend on the round, on what remains, or on a state that can vary."""

    def arm(t: Array, policy: Policy, problem: Problem, contexts: Contexts) -> Array:
        draws, left = Draws.for_trial(0, 0), problem.budgets + t
        seen = contexts.observation(policy, problem.spec, jnp.int32(0), t.astype(jnp.int32), left)
        first = policy.init(problem, Draws.for_trial(0, t))
        decision = decide(policy, problem, first, seen, draws)
        later = policy.update(problem, first, seen, decision, Feedback(left[0], left))
        if policy.refit_rounds(problem):
            later = policy.refit(problem, later, seen.round)
        if policy.replan_rounds(problem):
            later = policy.replan(problem, later, Budget(seen.round, left, jnp.ones_like(left)))
        state = jax.tree.map(lambda a, b: a if a is b else jnp.where(t > 0, a, b), first, later)
        return decide(policy, problem, state, seen, draws).arm

    return bool(sources(arm, *shapes))


def _choose(arrays: Any) -> Any:
    arms, policy, problem, contexts, seed = arrays
    draws = Draws.for_trial(seed, 0)
    state = policy.init(problem, draws)

    def one(i: Array, arms: Array) -> Array:
        seen = contexts.observation(policy, problem.spec, i, jnp.int32(0), problem.budgets)
        arm = jnp.asarray(decide(policy, problem, state, seen, draws.at(i)).arm, jnp.int32)
        if seen.available is not None:
            arm = jnp.where(seen.available[arm], arm, -1)
        return arms.at[i].set(arm)

    return lax.fori_loop(0, len(arms), one, arms), *arrays[1:]


def doubly_robust_scores(
    predicted: np.ndarray, weights: np.ndarray, seen: np.ndarray
) -> np.ndarray:
    """m(x, a) + 1(a is logged)/p · (y − m(x, a)), for each row."""
    return predicted + weights[:, None] * (seen - predicted)


def effective_rows(weights: np.ndarray) -> float:
    """(Σw)²/Σw² (Kish)."""
    return weights.sum() ** 2 / max(weights @ weights, 1e-300)


def _drawn_runs(
    outcomes: np.ndarray, weights: np.ndarray, problem: Problem, n: int, random: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Sums of the `outcomes` over the paid rounds, and with the round that stops the run too."""
    cutoffs, budgets = weights.cumsum(), np.asarray(problem.budgets)[:, None, None]
    paid, drawn = np.zeros((2, n, outcomes.shape[1]))
    live, left = np.arange(n), problem.horizon
    while left and len(live):
        length = min(left, max(_CHUNK // len(live), 1))
        rows = outcomes[cutoffs.searchsorted(cutoffs[-1] * random.rand(len(live), length))]
        spent = (paid[live, None] + rows.cumsum(axis=1)).T[1:-1].astype(budgets.dtype)
        is_paid = np.logical_and.accumulate(~overdraws(spent, budgets).T, axis=1)  # type: ignore[arg-type]
        is_drawn = np.pad(is_paid[:, :-1], ((0, 0), (1, 0)), constant_values=True)
        paid[live] += (rows * is_paid[..., None]).sum(axis=1)
        drawn[live] += (rows * is_drawn[..., None]).sum(axis=1)
        live, left = live[is_paid[:, -1]], left - length
    return paid, drawn


def _totals(
    outcomes: np.ndarray, weights: np.ndarray, scores: np.ndarray, problem: Problem, seed: int
) -> Answer:
    """Regressing drawn runs' totals on their luck gives the totals' slopes in one round's means."""
    rows, mean, budgets = (
        effective_rows(weights),
        weights @ outcomes / weights.sum(),
        problem.budgets,
    )
    length = problem.horizon / max(1, *(mean[1:] * problem.horizon / np.asarray(budgets)))
    n = int(np.clip(_DRAWN_ROUNDS / length, _FEWEST_RUNS, _MOST_RUNS))
    counted = np.pad(outcomes, ((0, 0), (0, 1)), constant_values=1)
    paid, drawn = _drawn_runs(counted, weights, problem, n, np.random.RandomState(seed))
    varies, rounds = np.ptp(outcomes, axis=0) > 0, drawn[:, -1].mean()
    unit = outcomes.std(axis=0)[varies]
    luck = (drawn[:, :-1] - drawn[:, -1:] * mean)[:, varies] / unit
    design = np.pad(luck, ((0, 0), (1, 0)), constant_values=1)
    fit = np.linalg.lstsq(design, paid)[0]
    each = fit[0] + rounds * ((scores - mean)[:, varies] / unit) @ fit[1:]
    unexplained = (paid - design @ fit)[:, 0].var() * (rounds / rows + 1 / n)
    error = np.sqrt(each[:, 0].var(ddof=1) / len(each) + unexplained)
    reward, *spent, played = each.mean(axis=0)
    half = half_width(error * rows**0.5, rows)
    return Answer(reward, half, np.minimum(spent, budgets), min(played, problem.horizon), rows)


class DoublyRobust:
    def __init__(self, log: Log, seed: int) -> None:
        self._log, self._seed, self._contexts = log, seed, on_host(Contexts.of(log))
        self._folds = np.random.RandomState(seed).permutation(len(log.arms)) % _FOLDS
        # As the ledger would book them.
        self._outcomes = log.outcomes.astype(jnp.result_type(float)).astype(float)

    def _design(self, rows: np.ndarray, arm: int) -> np.ndarray:
        features, scaling = self._log.features, self._log.spec.scaling
        own = scaling.apply(features[rows] if features.ndim == 2 else features[rows, arm])  # type: ignore[union-attr, arg-type]
        return np.pad(np.asarray(own, float), ((0, 0), (1, 0)), constant_values=1)

    @functools.cached_property
    def _models(self) -> dict[tuple[int, int], np.ndarray]:
        """For each arm and fold, ridge regression on that arm's rows in the other folds."""
        found = {}
        for arm in range(self._log.spec.n_arms):
            own = np.flatnonzero(self._log.arms == arm)
            for fold in range(_FOLDS):
                rows = own[self._folds[own] != fold]
                x = self._design(rows, arm)
                penalty = np.diag([1e-9] + [_PENALTY] * (x.shape[1] - 1))
                found[arm, fold] = np.linalg.solve(x.T @ x + penalty, x.T @ self._outcomes[rows])
        return found

    def _predicted(self, arms: np.ndarray) -> np.ndarray:
        means = np.zeros_like(self._outcomes)
        for (arm, fold), coefficients in self._models.items():
            rows = np.flatnonzero((arms == arm) & (self._folds == fold))
            means[rows] = self._design(rows, arm) @ coefficients
        return means

    def _arms(self, policy: Policy, problem: Problem) -> np.ndarray:
        if _changes(abstract((policy, problem, self._contexts)), None):
            raise UnanswerableError(
                "it learns or paces, which a doubly robust estimate cannot follow; use replay"
            )
        arms, spec = np.zeros(len(self._folds), np.int32), problem.spec
        policy, problem, seed = on_host((policy, problem, np.uint32(self._seed)))
        bound(_choose, (arms, policy, problem, self._contexts, seed))()
        if arms.min() < 0 or arms.max() >= spec.n_actions:
            raise UnanswerableError(INVALID)
        for arm in np.setdiff1d(arms[arms < spec.n_arms], self._log.arms):
            raise UnanswerableError(f"the log never tried {(spec.arm_names or ())[arm]!r}")
        return arms

    def __call__(self, policy: Policy, problem: Problem) -> Answer:
        log, arms = self._log, self._arms(policy, problem)
        is_null = arms == problem.spec.n_arms
        weights = np.where(is_null, 1.0, (arms == log.arms) / log.probabilities)
        if (rows := effective_rows(weights[~is_null])) < FEWEST_ROWS and not is_null.all():
            raise UnanswerableError(
                f"the rows that agree with it are worth {rows:.0f}, and {FEWEST_ROWS} are needed"
            )
        if fault := weights_fault(weights, 1.0, "its choice"):
            raise UnanswerableError(fault)
        outcomes = np.where(is_null[:, None], 0.0, self._outcomes)
        scores = doubly_robust_scores(self._predicted(arms), weights, outcomes)
        errors = scores[:, 1:].std(axis=0) / len(scores) ** 0.5
        is_close = abs(scores[:, 1:].mean(axis=0) - np.asarray(problem.rate)) < 3 * errors
        if is_close.any() and problem.horizon > effective_rows(weights):
            raise UnanswerableError("the log is too short to tell whether the budget would last")
        return _totals(outcomes[weights > 0], weights[weights > 0], scores, problem, self._seed)
