"""Rejection replay (Li et al. 2011; Dudík et al. 2012), which is unbiased for policies that learn.

A row is accepted with probability c/p if the policy picks its arm. Every context is then accepted
with the same probability c, so the accepted rows are distributed as the policy's own run would be.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cbwk_jax.core.intervals import half_width
from cbwk_jax.offline.estimates import Answer, UnanswerableError
from cbwk_jax.offline.runs import Replayer
from cbwk_jax.offline.weights import Weights

_ENOUGH_RUNS = 100  # over all shuffles, for a stable mean and standard deviation
_FEWEST_APART = 3  # with fewer separate runs in the log, the shuffles understate the error


def _least_probabilities(weights: Weights) -> np.ndarray:
    """Each arm's least logged probability, or 0 if the log cannot evaluate that arm."""
    each = zip(weights.own, weights.faults, strict=True)
    return np.array([0 if fault else min(1 / weights.values[own].max(), 1) for own, fault in each])


def accepted_rows(weights: Weights) -> int:
    """The expected number of accepted rows, for a policy that picks every arm at times."""
    floors = _least_probabilities(weights)
    return int(len(weights.values) * floors[floors > 0].min(initial=1))


def _runs(runner: Replayer, weights: Weights, rate: float, seed: int) -> tuple[Any, int]:
    """Each run's totals and the number of shuffles, or None if the policy picks a rarer arm."""
    n, is_rarer = len(weights.values), _least_probabilities(weights) < rate
    random, totals, share = np.random.RandomState(seed), list[Any](), runner.horizon / (n * rate)
    for shuffles in range(1, 4 * _ENOUGH_RUNS):
        coins = random.rand(n) / rate
        kept = random.permutation(np.flatnonzero(coins < np.maximum(weights.values, 1)))
        runner.show(kept, coins[kept])
        # Start a run only if enough rows remain. Otherwise short runs would be kept more often.
        while len(kept) and runner.used < 1 and (not runner.used or runner.used <= 1 - share):
            if (found := runner.play(len(totals))) is not None:
                totals.append(found)
            if (runner.asked & is_rarer).any():
                return None, 0
        if len(totals) >= _ENOUGH_RUNS:
            return np.array(totals), shuffles
    raise UnanswerableError(f"the log's rows do not last for horizon={runner.horizon}")


def replay(runner: Replayer, weights: Weights, spread: float, seed: int) -> Answer:
    """Estimate by replay, with c lowered to the least probability of any arm that is picked."""
    floors = _least_probabilities(weights)
    rate, totals = floors.max() or 1.0, None
    while totals is None:
        if (n := int(len(weights.values) * rate + 1e-6)) < runner.horizon:
            raise UnanswerableError(
                f"replay accepts about {n:,} rows, at the logger's least probability of "
                f'{rate:.3g}, and a run needs {runner.horizon:,}; use method="bootstrap"'
            )
        totals, shuffles = _runs(runner, weights, rate, seed)
        rate = floors[runner.asked].min(initial=rate)
    # Shuffles share their rows, so they steady the estimate but do not narrow its interval.
    apart = max(len(totals) / shuffles, 2)
    answer, _ = runner.mean_of(totals)
    half = half_width(totals[:, 0].std(ddof=1) * np.sqrt(apart / (apart - 1 + 1 / shuffles)), apart)
    if n < _FEWEST_APART * runner.horizon:
        half = max(half, spread * answer.rounds / n**0.5)
    return answer._replace(half_width=max(half, 3 * spread * answer.rounds / n), rows=n)
