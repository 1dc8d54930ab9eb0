"""A run's totals, for a policy that neither learns nor paces.

Regressing drawn runs' totals on their noise with costs gives the totals' slopes in one round's
means, along which the scores then correct them.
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

_MOST_UNKNOWN = 0.05  # of the rounds; up to this, they only widen the interval
_SHORTEST_PHASE = 0.02  # of the rounds, for its costs to get slopes


class RowTotals(NamedTuple):
    """`each` is a score for every row's totals and rounds. `error` is what their spread misses."""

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
    """The reward at stake in a round, where the log cannot tell whether the budgets would last.

    No one slope holds there. In a run that is shorter than the log, its own noise smooths that.
    """
    costs = first.scores[:, 1:]
    margin = 3 * costs.std(axis=0) / len(costs) ** 0.5
    is_close = (abs(costs.mean(axis=0) - rate) < margin) & (length > first.rows)
    return abs(first.scores[:, 0].mean()) * min((is_close * margin / rate).max(), 1.0)


def _stretches(problem: Problem) -> list[tuple[int, list[int]]]:
    """How often each kind of independent stretch comes, and the lengths of its periods."""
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
    """p (1 + (y − μ)ᵀΣ⁻¹δ): the same outcomes, with their mean moved by δ to that of the scores."""
    centred, shares = round.outcomes - round.mean, round.probabilities
    unit = np.where(np.ptp(centred, axis=0) > 0, np.ptp(centred, axis=0), np.inf)
    centred, move = centred / unit, (round.scores.mean(axis=0) - round.mean) / unit
    slopes = np.linalg.lstsq(centred.T * shares @ centred, move, 1e-9)[0]
    shares = shares * (1 + centred @ slopes).clip(0)
    return replace(round, probabilities=shares / shares.sum())


def _violations(question: Question, round_of: RoundOf, seed: int) -> tuple[np.ndarray, float]:
    """The runs' mean, and the share without any. With carry-over the worst period's end counts."""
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
    """A reward that the log never showed may differ from the usual by `spread`."""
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
