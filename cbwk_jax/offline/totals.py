"""A run's totals, for a policy that neither learns nor paces.

Runs are drawn from the rows that agree with the policy, whose mean outcome differs a little from
the estimator's. Regressing the runs' totals on the noise in their costs shows how the totals change
with a round's mean cost. These slopes turn each row's score for a round into a score for the run.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cbwk_jax.core.intervals import half_width
from cbwk_jax.core.periods import period_starts
from cbwk_jax.offline.drawn_runs import DrawnRuns, RoundOf
from cbwk_jax.offline.estimates import Answer, Question, UnanswerableError, unseen_share
from cbwk_jax.offline.scores import OneRound
from cbwk_jax.types import Problem

_MOST_UNKNOWN = 0.05  # the share of rounds that may lack evidence, which only widens the interval
_SHORTEST_PHASE = 0.02  # a phase with a smaller share of the rounds is left out of the regression


class RowTotals(NamedTuple):
    """`each` has every row's score for the totals and rounds. `error` is the rest of the error."""

    each: np.ndarray
    error: float
    phases: list[tuple[OneRound, float]]


def _corrected(runs: DrawnRuns) -> RowTotals:
    phases, n = list(runs.phases.values()), len(runs.totals)
    rounds = [phase.paid.mean() for phase in phases]
    totals = np.column_stack([runs.totals, sum(x.paid * x.round.answered for x in phases)])
    direct, regressors, shifts = 0.0, [np.ones((n, 1))], []
    for phase, paid in zip(phases, rounds, strict=True):
        own = phase.round
        varies, shift = np.ptp(own.outcomes[:, 1:], axis=0) > 0, own.scores - own.mean
        direct += paid * np.pad(shift * np.append(True, varies), ((0, 0), (0, 1)))
        if paid >= _SHORTEST_PHASE * sum(rounds):
            unit = own.outcomes[:, 1:].std(axis=0)[varies]
            regressors.append(phase.noise[:, varies] / unit)
            shifts.append(paid * shift[:, 1:][:, varies] / unit)
    fit = np.linalg.lstsq(design := np.hstack(regressors), totals)[0]
    each = fit[0] + direct + np.hstack(shifts) @ fit[1:]
    uses = sum(paid / max(x.round.rows, 1) for x, paid in zip(phases, rounds, strict=True))
    error = np.sqrt((totals - design @ fit)[:, 0].var() * (uses + 1 / n))
    return RowTotals(each, error, [(x.round, paid) for x, paid in zip(phases, rounds, strict=True)])


def _boundary_error(first: OneRound, rate: np.ndarray, length: int) -> float:
    """Extra error in a round's reward, where the log cannot tell whether a budget would last.

    The totals have a kink there, so no single slope is right. In a run that is shorter than the
    log, the run's own noise smooths the kink.
    """
    costs = first.scores[:, 1:]
    margin = 3 * costs.std(axis=0) / len(costs) ** 0.5
    is_close = (abs(costs.mean(axis=0) - rate) < margin) & (length > first.rows)
    return abs(first.scores[:, 0].mean()) * min((is_close * margin / rate).max(), 1.0)


def _stretches(problem: Problem) -> list[tuple[int, list[int]]]:
    """The run's independent stretches, each as how often it occurs and its periods' lengths."""
    lengths = np.diff(period_starts(problem.horizon, problem.periods))
    if problem.carry_over:
        return [(1, lengths.tolist())]
    return [(n, [x]) for x, n in zip(*np.unique(lengths, return_counts=True), strict=True)]


def _estimate(question: Question, round_of: RoundOf, lengths: list[int], seed: int) -> RowTotals:
    runs = DrawnRuns(question, round_of, sum(lengths), seed)
    for _ in runs.periods(lengths):
        pass
    return _corrected(runs)


def _tilted(round: OneRound) -> OneRound:
    """Reweight the outcomes by 1 + (y − μ)ᵀΣ⁻¹δ, to move their mean by δ to the scores' mean."""
    centred, shares = round.outcomes - round.mean, round.probabilities
    unit = np.where(np.ptp(centred, axis=0) > 0, np.ptp(centred, axis=0), np.inf)
    centred, move = centred / unit, (round.scores.mean(axis=0) - round.mean) / unit
    slopes = np.linalg.lstsq(centred.T * shares @ centred, move, 1e-9)[0]
    shares = shares * (1 + centred @ slopes).clip(0)
    return replace(round, probabilities=shares / shares.sum())


def _violations(question: Question, round_of: RoundOf, seed: int) -> tuple[np.ndarray, float]:
    """The runs' mean violation, and the share of runs that have none.

    With carry-over, a run's violation is the greatest at the end of any period.
    """
    constraints, violation, met = question.problem.spec.constraints, np.zeros(()), 1.0
    assert constraints
    for count, lengths in _stretches(question.problem):
        runs = DrawnRuns(question, lambda mask: _tilted(round_of(mask)), sum(lengths), seed)
        runs.draws_all, worst = True, np.zeros(())
        for rounds in runs.periods(lengths):
            sums = np.vstack([runs.earned, runs.spent.T])
            worst = np.maximum(worst, constraints.violation(sums, np.float64(rounds)).T)
        violation = violation + count * worst.mean(axis=0)
        met *= np.mean(~worst.any(axis=1)) ** count
    return violation, met


def totals(question: Question, round_of: RoundOf, spread: float, seed: int) -> Answer:
    """Estimate a run. A reward that the log never showed may differ from the mean by `spread`."""
    problem, stretches = question.problem, _stretches(question.problem)
    parts = [(count, _estimate(question, round_of, own, seed)) for count, own in stretches]
    each = np.sum([count * part.each for count, part in parts], axis=0)
    phases = [(own, count * paid) for count, part in parts for own, paid in part.phases]
    reward, *spent, rounds = each.mean(axis=0)

    unknown = [paid * own.unknown for own, paid in phases]
    if sum(unknown) > _MOST_UNKNOWN * sum(paid for _, paid in phases):
        raise UnanswerableError(phases[np.argmax(unknown)][0].fault)
    main, _ = max(phases, key=lambda x: x[1] * x[0].played / max(x[0].rows, 1))
    rate = np.asarray(problem.rate)
    of_scores = each[:, 0].std() / max(len(each) - 1, 1) ** 0.5
    error = np.hypot(of_scores, sum(count * part.error for count, part in parts))
    rows = max(main.rows, 2)
    unseen = spread * sum(paid * own.played * unseen_share(own.rows) for own, paid in phases)
    longest = max(sum(lengths) for _, lengths in stretches)
    edge = problem.horizon * _boundary_error(phases[0][0], rate, longest)
    half = np.hypot(half_width(error * rows**0.5, rows), unseen) + spread * sum(unknown) + edge
    most = np.asarray(problem.limits)
    answer = Answer(reward, half, np.minimum(spent, most), min(rounds, problem.horizon), main.rows)
    if not problem.spec.constraints:
        return answer
    violation, met = _violations(question, round_of, seed)
    return answer._replace(violation=violation, met=met)
