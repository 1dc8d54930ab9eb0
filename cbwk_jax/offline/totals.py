"""A run's totals, for a policy that neither learns nor paces.

Its rounds are independent while the same arms can be paid for; call such a stretch a phase. Runs
are drawn from each phase's distribution. Regressing their totals on their luck with costs gives
the totals' slopes in one round's means, along which the scores then correct them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cbwk_jax.core.periods import period_starts
from cbwk_jax.core.summaries import half_width
from cbwk_jax.engine.ledger import overdraws
from cbwk_jax.offline.estimates import (
    Answer,
    Question,
    UnanswerableError,
    payable,
    reward_span,
    spendable,
    unseen_share,
)
from cbwk_jax.offline.scores import OneRound

Mask = tuple[bool, ...]  # the arms that can be paid for
RoundOf = Callable[[Mask], OneRound]
_DRAWN_ROUNDS, _FEWEST_RUNS, _MOST_RUNS = 200_000, 200, 10_000
_CHUNK = 2**16
_MOST_UNKNOWN = 0.05  # of the rounds; up to this, they only widen the interval
_SHORTEST_PHASE = 0.02  # of the rounds, for its costs to get slopes


@dataclass
class Phase:
    """For each run, the rounds `paid` for, and the `luck` of their costs: the sum less its mean."""

    round: OneRound
    paid: np.ndarray
    luck: np.ndarray
    cutoffs: np.ndarray


@dataclass
class DrawnRuns:
    """`totals` `[runs, 1 + K]` have each drawn round at its phase's mean. `spent` is as drawn."""

    question: Question
    round_of: RoundOf
    random: np.random.RandomState
    totals: np.ndarray
    spent: np.ndarray
    phases: dict[Mask, Phase] = field(default_factory=dict)

    def _phase(self, mask: Mask) -> Phase:
        if mask not in self.phases:
            own, zeros = self.round_of(mask), np.zeros_like(self.spent)
            self.phases[mask] = Phase(own, np.zeros(len(zeros)), zeros, own.probabilities.cumsum())
        return self.phases[mask]

    def _has_ended(self, start: np.ndarray, spent: np.ndarray, allowance: np.ndarray) -> np.ndarray:
        """Whether a phase that began at `start` is over once so much is `spent`, `[..., K]`."""
        if self.question.stop != "fallback":
            booked = spent.T.astype(allowance.dtype)
            return overdraws(booked, allowance.reshape(-1, *[1] * (spent.ndim - 1))).T  # type: ignore[arg-type, return-value]
        before, after = (spendable(allowance - x, allowance).T for x in (start, spent))
        each = zip(np.sort(self.question.greatest.T), before, after, strict=True)
        moved = [g.searchsorted(b, "right") != g.searchsorted(a, "right") for g, b, a in each]
        return np.any(moved, axis=0).T

    def _go_on(
        self, phase: Phase, runs: np.ndarray, left: np.ndarray, allowance: np.ndarray, is_last: bool
    ) -> None:
        """Play a chunk of each run, up to the end of its phase, and take it from what is `left`."""
        outcomes, mean, start = phase.round.outcomes, phase.round.mean, self.spent[runs, None]
        extremes = np.stack([outcomes[:, 1:].min(0).clip(None, 0), outcomes[:, 1:].max(0).clip(0)])
        lasts = not self._has_ended(
            start, start + left[runs, None, None] * extremes, allowance
        ).any()
        if lasts and (is_last or not extremes.any()):
            drawn, sums, lost = left[runs], left[runs, None] * mean, np.zeros(len(runs), bool)
        else:
            length = min(left[runs].max(), max(_CHUNK // len(runs), 1))
            coins = phase.cutoffs[-1] * self.random.rand(len(runs), length)
            rows, each = outcomes[phase.cutoffs.searchsorted(coins)], np.arange(len(runs))
            running = rows.cumsum(axis=1)
            ends = self._has_ended(start, start + running[..., 1:], allowance)
            drawn = np.minimum(np.where(ends.any(1), ends.argmax(1) + 1, length), left[runs])
            sums, lost = running[each, drawn - 1], ends[each, drawn - 1]
            lost &= self.question.stop == "strict"
            unpaid = lost[:, None] * rows[each, drawn - 1]
            self.totals[runs] -= unpaid
            self.spent[runs] -= unpaid[:, 1:]
        self.totals[runs] += drawn[:, None] * mean
        self.spent[runs] += sums[:, 1:]
        phase.luck[runs] += (sums - drawn[:, None] * mean)[:, 1:]
        phase.paid[runs] += drawn - lost
        left[runs] = np.where(lost, 0, left[runs] - drawn)

    def play_period(self, length: int, allowance: np.ndarray, is_last: bool) -> None:
        left, greatest = np.full(len(self.spent), length), self.question.greatest
        while len(live := np.flatnonzero(left)):
            masks = payable(greatest, spendable(allowance - self.spent[live], allowance))
            masks |= self.question.stop != "fallback"
            while len(live):
                is_alike = (masks == masks[0]).all(axis=1)
                self._go_on(self._phase(tuple(masks[0])), live[is_alike], left, allowance, is_last)
                live, masks = live[~is_alike], masks[~is_alike]


class Estimate(NamedTuple):
    """`each` is a score for every row's totals and rounds. `error` is what their spread misses."""

    each: np.ndarray
    error: float
    phases: list[tuple[OneRound, float]]


def _corrected(runs: DrawnRuns) -> Estimate:
    phases, n = list(runs.phases.values()), len(runs.totals)
    rounds = [phase.paid.mean() for phase in phases]
    totals = np.column_stack([runs.totals, sum(x.paid * x.round.answered for x in phases)])
    direct, lucks, shifts = 0.0, [np.ones((n, 1))], []
    for phase, paid in zip(phases, rounds, strict=True):
        own = phase.round
        varies, shift = np.ptp(own.outcomes[:, 1:], axis=0) > 0, own.scores - own.mean
        direct += paid * np.pad(shift * np.append(True, varies), ((0, 0), (0, 1)))
        if paid >= _SHORTEST_PHASE * sum(rounds):
            unit = own.outcomes[:, 1:].std(axis=0)[varies]
            lucks.append(phase.luck[:, varies] / unit)
            shifts.append(paid * shift[:, 1:][:, varies] / unit)
    fit = np.linalg.lstsq(design := np.hstack(lucks), totals)[0]
    each = fit[0] + direct + np.hstack(shifts) @ fit[1:]
    uses = sum(paid / max(x.round.rows, 1) for x, paid in zip(phases, rounds, strict=True))
    error = np.sqrt((totals - design @ fit)[:, 0].var() * (uses + 1 / n))
    return Estimate(each, error, [(x.round, paid) for x, paid in zip(phases, rounds, strict=True)])


def _near_the_edge(first: OneRound, rate: np.ndarray, length: int) -> float:
    """The reward at stake in a round, where the log cannot tell whether the budgets would last.

    No one slope holds there. In a run that is shorter than the log, its own noise smooths that.
    """
    costs = first.scores[:, 1:]
    reach = 3 * costs.std(axis=0) / len(costs) ** 0.5
    is_close = (abs(costs.mean(axis=0) - rate) < reach) & (length > first.rows)
    return abs(first.scores[:, 0].mean()) * min((is_close * reach / rate).max(), 1.0)


def _stretch(question: Question, round_of: RoundOf, lengths: Sequence[int], seed: int) -> Estimate:
    """Of consecutive periods, each of which keeps what the last one left."""
    problem, k = question.problem, question.greatest.shape[1]
    budgets, periods = np.asarray(problem.limits), problem.periods or 1
    n = int(np.clip(_DRAWN_ROUNDS / sum(lengths), _FEWEST_RUNS, _MOST_RUNS))
    zeros = np.zeros((n, 1 + k)), np.zeros((n, k))
    runs = DrawnRuns(question, round_of, np.random.RandomState(seed), *zeros)
    for number, length in enumerate(lengths, 1):
        allowance = (budgets.astype(float) * number / periods).astype(budgets.dtype)
        runs.play_period(length, allowance, number == len(lengths))
    return _corrected(runs)


def totals(question: Question, round_of: RoundOf, seed: int) -> Answer:
    problem, parts = question.problem, []
    lengths = np.diff(period_starts(problem.horizon, problem.periods))
    if problem.carry_over:
        parts.append((1, _stretch(question, round_of, lengths.tolist(), seed)))
    else:
        for length, count in zip(*np.unique(lengths, return_counts=True), strict=True):
            parts.append((count, _stretch(question, round_of, [length], seed)))
    each = np.sum([count * part.each for count, part in parts], axis=0)
    phases = [(own, count * paid) for count, part in parts for own, paid in part.phases]
    reward, *spent, rounds = each.mean(axis=0)

    unknown = [paid * own.unknown for own, paid in phases]
    if sum(unknown) > _MOST_UNKNOWN * sum(paid for _, paid in phases):
        raise UnanswerableError(phases[np.argmax(unknown)][0].fault)
    main, _ = max(phases, key=lambda x: x[1] * x[0].played / max(x[0].rows, 1))
    reach, rate = reward_span(problem.spec), np.asarray(problem.rate)
    error = np.hypot(
        each[:, 0].std() / max(len(each) - 1, 1) ** 0.5, sum(c * x.error for c, x in parts)
    )
    rows = max(main.rows, 2)
    unseen = reach * sum(paid * own.played * unseen_share(own.rows) for own, paid in phases)
    longest = problem.horizon if problem.carry_over else lengths.max()
    edge = problem.horizon * _near_the_edge(phases[0][0], rate, longest)
    half = np.hypot(half_width(error * rows**0.5, rows), unseen) + reach * sum(unknown) + edge
    most = np.asarray(problem.limits)
    return Answer(reward, half, np.minimum(spent, most), min(rounds, problem.horizon), main.rows)
