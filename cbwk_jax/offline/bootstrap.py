"""Cross-fitted replay, on rows that are drawn with replacement in proportion to their weights 1/p.

The log is split in half at random, and each resampled half serves as an environment. A policy
learns from one half, while its rewards and costs come from the other. It fits some of the first
half's noise, so this estimate is a little low. Scoring it on the half that it learned from gives an
estimate that is too high, and the interval is extended upwards by the gap between the two.
"""

from __future__ import annotations

import numpy as np

from cbwk_jax.core.intervals import half_width
from cbwk_jax.offline.estimates import Answer, UnanswerableError, unseen_share
from cbwk_jax.offline.runs import Replayer
from cbwk_jax.offline.weights import Weights

_SPLITS = 16
_USUAL_RUNS, _MOST_RUNS, _CHEAP_ROWS = 4, 64, 20_000  # runs in each half; more if they are short
_SPARE = 3  # the rows that are drawn, as a multiple of those that a run should need
_MOST_ROWS = 5 * 10**7
_TRIES = 3


def _masses(weights: Weights) -> np.ndarray:
    """Each row's sampling weight. It is at least 1, since any row suits a round without an arm."""
    return np.maximum(weights.values, 1)


def capacity(weights: Weights, horizon: int) -> int:
    """How many rows to draw at a time."""
    needed = _SPARE * (horizon + 100) * 2 ** int(np.ceil(np.log2(_masses(weights).mean() + 0.5)))
    if needed > _MOST_ROWS:
        raise UnanswerableError(f"horizon={horizon} is too long to replay among so many arms")
    return needed


def _halves(weights: Weights, random: np.random.RandomState) -> list[np.ndarray]:
    """Two random masks of rows. If one gets none of an arm's rows, it is given all of them."""
    n = len(weights.values)
    halves = [first := random.permutation(n) < n // 2, ~first]
    for own in weights.own:
        for half in halves:
            half[own] |= not half[own].any()
    return halves


class _Sampler:
    def __init__(self, runner: Replayer, weights: Weights, seed: int) -> None:
        self._runner, self._masses = runner, _masses(weights)
        self._n_rows, self._number = capacity(weights, runner.horizon), 0
        self.random = np.random.RandomState(seed)

    def _show(self, kept: np.ndarray, which: int) -> None:
        masses = self._masses[rows := np.flatnonzero(kept)]
        order = rows.repeat(self.random.multinomial(self._n_rows, masses / masses.sum()))
        self.random.shuffle(order)
        self._runner.show(order, self.random.rand(len(order)) * self._masses[order], which)

    def runs(self, learned: np.ndarray, paid: np.ndarray, n: int) -> np.ndarray:
        """The totals of n runs that learn from the rows `learned` and are scored on `paid`."""
        totals, failures = list[np.ndarray](), 0
        while len(totals) < n:
            self._show(paid, 0)
            self._show(learned, 1)
            while len(totals) < n and self._runner.used < 0.5:
                self._number += 1
                if (found := self._runner.play(self._number)) is not None:
                    totals.append(found)
                elif (failures := failures + 1) > _TRIES * n:
                    raise UnanswerableError("too few of the log's rows agree with it")
        return np.array(totals)


def halving_variance(first: np.ndarray, second: np.ndarray) -> float:
    """The whole log's variance from two halves' estimates: (V₁ − V₂)²/4 (McCarthy 1969)."""
    return float(((first - second) ** 2).mean() / 4)


def bootstrap(runner: Replayer, weights: Weights, spread: float, seed: int) -> Answer:
    sampler, n_arms = _Sampler(runner, weights, seed), len(weights.rows)
    # Play enough runs on a half that their noise is about as large as its sampling error.
    most = np.clip(_CHEAP_ROWS / (runner.horizon * n_arms), _USUAL_RUNS, _MOST_RUNS)
    each = int(np.clip(weights.rows.max() / runner.horizon / 2, 2, most))
    splits = (_halves(weights, sampler.random) for _ in range(_SPLITS))
    runs = np.array([[[sampler.runs(a, b, each) for b in own] for a in own] for own in splits])
    (own, crossed), (crossed_back, other) = runs[..., 0].mean(axis=-1).transpose(1, 2, 0)
    of_runs = runs[..., 0].var(axis=-1, ddof=1).mean() / each
    of_halves = (halving_variance(own, other) + halving_variance(crossed, crossed_back)) / 2
    variance = max(of_halves - of_runs / 2, of_halves / 4) + of_runs / (2 * _SPLITS)
    gap = max((own + other).mean() - (crossed + crossed_back).mean(), 0) / 2

    answer, plays = runner.mean_of(runs[:, [0, 1], [1, 0]].reshape(-1, runs.shape[-1]))
    rows = len(weights.values)
    if plays.any():
        rows = 1 / ((plays / plays.sum()) ** 2 / np.maximum(weights.rows, 1)).sum()
    unseen = spread * plays.sum() * unseen_share(rows)
    half = np.hypot(half_width(np.sqrt(variance * _SPLITS), _SPLITS), unseen)
    return answer._replace(half_width=half, rows=rows, above=np.hypot(half, gap) - half)
