"""Checks on a trace, for regression tests of any policy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from cbwk_jax.core.periods import period_starts
from cbwk_jax.engine.results import Trace, Trials

__all__ = ["InvariantError", "check"]

# An invariant's name, a mask `[budget, trial, round, ...]` of its failures, and its statement in
# words. An inequality also gives its two sides.
_Finding = tuple[str, np.ndarray, str, *tuple[np.ndarray, ...]]


class InvariantError(AssertionError):
    """The `invariant` of this name fails at this `budget` (an index), `trial` and `round`."""

    def __init__(
        self, message: str, invariant: str = "", budget: int = 0, trial: int = 0, round: int = 0
    ) -> None:
        super().__init__(message)
        self.invariant, self.budget, self.trial, self.round = invariant, budget, trial, round


def check(trials: Trials) -> tuple[str, ...]:
    """Raise `InvariantError` at the first invariant that fails; else name those that were checked.

    Every policy is checked for `finite`, `queue_non_negative`, `nothing_after_stop`,
    `ledger_matches_costs`, and its stopping rule's `within_budget` or `stops_at_budget`. One that
    declares a `queue_law` is checked for `queue_covers_overspend`, `drift_bound` and
    `queue_recursion` too. Stops and budgets are those of each period, and a world with unavailable
    arms adds `arm_available`. Constraints add `violation_matches_outcomes`, and their queues are
    checked with the others. Comparisons allow for rounding in the trace's precision.

    Args:
        trials: From `run_trials(..., trace=True)`, outside `jit`.
    """
    if getattr(trials, "trace", None) is None:
        raise ValueError("invariants.check needs a trace: call run_trials(..., trace=True)")
    if np.ndim(trials.reward) != 2:
        raise ValueError("invariants.check takes one run; index the leading axis that vmap added")
    eps = 4 * float(np.finfo(trials.reward.dtype).eps)
    exact = jax.tree.map(lambda x: np.asarray(x, np.float64), trials)
    checked = []
    for name, fails, claim, *sides in _findings(exact, exact.trace, eps):
        if fails.any():
            budget, position, round = map(int, np.unravel_index(fails.argmax(), fails.shape)[:3])
            amounts = "/".join(f"{amount:g}" for amount in exact.budgets[budget])
            trial = int(exact.first_trial) + position
            place = f"budget {amounts} (index {budget}), trial {trial}, round {round}"
            if sides:
                left, right = (side.flat[fails.argmax()] for side in sides)
                claim += f". Here the two sides are {left:.6g} and {right:.6g}"
            raise InvariantError(f"{name} fails at {place}: {claim}", name, budget, trial, round)
        checked.append(name)
    return tuple(checked)


def _above(value: Any, limit: Any) -> np.ndarray:
    """value > limit, or either is NaN."""
    return ~(value <= limit)


def _running(values: np.ndarray) -> np.ndarray:
    """Sums over the rounds so far. A plain `cumsum` rounds more than a float64 ledger does."""
    sums = values.cumsum(axis=2, dtype=float)
    before = np.concatenate([np.zeros_like(sums[:, :, :1]), sums[:, :, :-1]], axis=2)
    added = sums - before
    return sums + ((before - (sums - added)) + (values - added)).cumsum(axis=2)  # Knuth's TwoSum


def _since(starts: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Running sums over the rounds, begun afresh at each of the `starts`."""
    parts = np.split(values, starts[1:-1], axis=2)
    return np.concatenate([*map(_running, parts)], axis=2)


def _any_later(starts: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Whether a later round of the same period is flagged."""
    return _since(starts[-1] - starts[::-1], flags[:, :, ::-1])[:, :, ::-1] > flags


def _due(trials: Trials, paid: np.ndarray, is_open: np.ndarray) -> np.ndarray:
    """The rounds that should have been paid: the first `trials.rounds` that the rule allows."""
    if trials.stop == "skip":
        due = paid & is_open
    elif trials.periods is None:
        due = is_open
    else:
        starts = period_starts(trials.horizon, trials.periods)
        due = is_open & (paid | _any_later(starts, paid) | (trials.stop == "never"))
    rounds = np.asarray(trials.rounds)[..., None]
    too_few = (due.sum(axis=2, keepdims=True) < rounds) & (np.arange(trials.horizon) == 0)
    return (due & (due.cumsum(axis=2) <= rounds)) ^ too_few


def _limits(trials: Trials) -> tuple[np.ndarray, np.ndarray]:
    """The rounds at which spending is reset, and the limit on spending in each round."""
    starts = period_starts(trials.horizon, trials.periods)
    counted, shares = starts, np.ones(trials.horizon, int)
    if trials.carry_over:
        counted, shares = starts[[0, -1]], starts.searchsorted(np.arange(trials.horizon), "right")
    return counted, np.asarray(trials.budgets)[:, None, None] * shares[:, None] / (len(starts) - 1)


def _may_overdraw(trials: Trials, costs: np.ndarray, eps: float) -> np.ndarray | bool:
    """The rounds that use up some resource. Under `"skip"` they may spend without being paid."""
    if trials.stop != "skip":
        return False
    counted, limits = _limits(trials)
    is_gone = _since(counted, costs) >= limits - eps * _since(counted, abs(costs))
    return (is_gone & (costs > 0)).any(axis=3, keepdims=True)


def _budget_findings(
    trials: Trials, trace: Trace, paid: np.ndarray, is_open: np.ndarray, eps: float
) -> Iterator[_Finding]:
    starts, (counted, limits) = period_starts(trials.horizon, trials.periods), _limits(trials)
    if trials.stop in ("strict", "skip"):
        costs = np.asarray(trace.cost_seen)
        over = _above(_since(counted, costs), limits + eps * _since(counted, abs(costs)))
        yield "within_budget", over, "spending passes the budget"
    if trials.stop == "paper":
        spent = _since(counted, np.asarray(trace.cost_mean))
        shares = np.where(limits > 0, spent / np.where(limits > 0, limits, 1), 1 + np.sign(spent))
        used = shares.max(axis=3)
        goes_on = _any_later(starts, paid)
        late = goes_on & _above(used, 1 + eps)
        early = paid & ~goes_on & _any_later(starts, is_open) & _above(1 - eps, used)
        yield (
            "stops_at_budget",
            late | early,
            "the trial must end just as mean costs reach B (AUPD, eq. 8)",
        )


def _rows(trials: Trials, reward: Any, costs: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each constraint's left side for these outcomes, on the last axis, and its terms' sizes."""
    assert trials.constraints
    outcomes = np.concatenate([reward[..., None], costs], axis=3)
    weights = trials.constraints.uses(np.eye(outcomes.shape[3]))
    return outcomes @ weights.T, abs(outcomes) @ abs(weights.T)


def _charged(trials: Trials, trace: Trace) -> tuple[np.ndarray, np.ndarray]:
    """What the queues are charged, and the sizes of the terms that determine its rounding error."""
    estimate, rate = np.asarray(trace.cost_estimate), np.asarray(trials.budgets) / trials.horizon
    # A target is B/T less a margin, so it carries the rounding of B/T even where it is small.
    sizes = abs(estimate) + np.nan_to_num(rate, posinf=0)[:, None, None]
    if trials.constraints is None:
        return estimate, sizes
    rows, terms = _rows(trials, trace.reward_seen, trace.cost_seen)
    terms += abs(trials.constraints.uses(np.eye(len(trials.scales)))) @ trials.scales  # type: ignore[arg-type]
    return np.concatenate([estimate, rows], axis=3), np.concatenate([sizes, terms], axis=3)


def _violation_finding(trials: Trials, trace: Trace, eps: float) -> _Finding:
    assert trials.constraints
    rows, terms = _rows(trials, trace.reward_seen, trace.cost_seen)
    rates, counted = np.asarray(trials.constraints.rates), _limits(trials)[0]
    ends = period_starts(trials.horizon, trials.periods)[1:] - 1
    each = np.maximum(_since(counted, rows - rates)[:, :, ends], 0)
    found = each.max(axis=2) if trials.carry_over else each.sum(axis=2)
    stated, off = np.asarray(trials.violation), np.zeros(rows.shape, bool)
    off[:, :, -1] = _above(abs(found - stated), 2 * eps * (terms + abs(rates)).sum(axis=2))
    sides = (np.broadcast_to(x[:, :, None], off.shape) for x in (stated, found))
    return "violation_matches_outcomes", off, "the violation must be [Σg]⁺ of the outcomes", *sides


def _findings(trials: Trials, trace: Trace, eps: float) -> Iterator[_Finding]:
    t, actions = np.arange(trials.horizon), np.asarray(trace.action, int)
    queue, costs = np.asarray(trace.queue), np.asarray(trace.cost_seen)
    before = np.concatenate(
        [queue[:, :, :1] * (trials.queue_law is None), queue[:, :, :-1]], axis=2
    )

    ended = np.where(actions >= 0, t + 1, 0).max(axis=2, keepdims=True)
    flagged = (np.asarray(trials.finite) == 0)[..., None] & (t == np.minimum(ended, t[-1]))
    yield "finite", flagged, "the trial met a NaN, an infinity, or an arm that it cannot play"
    yield "queue_non_negative", _above(-queue, 0), "a queue is below 0"

    is_open: Any = np.ones(actions.shape, bool)
    if trace.available is not None:
        available = np.asarray(trace.available, bool)
        is_open, own = available.any(axis=3), np.take_along_axis(available, actions[..., None], 3)
        yield "arm_available", (actions >= 0) & ~own[..., 0], "an unavailable arm was paid for"

    paid = _due(trials, actions >= 0, is_open)
    is_charged = (costs != 0) & np.logical_not(_may_overdraw(trials, costs, eps))
    moves = (is_charged | (np.asarray(trace.cost_estimate) != 0)).any(axis=3)
    moves |= (queue != before).any(axis=3) | (np.asarray(trace.reward_seen) != 0)
    yield (
        "nothing_after_stop",
        (moves & ~paid) | ((actions >= 0) != paid),
        "only a paid round may have an action, earn or spend anything, or move the queue",
    )
    yield from _budget_findings(trials, trace, paid, is_open, eps)

    spent = _running(costs)
    # XLA may round mean + noise in two ways, which shows where they nearly cancel.
    rounding = eps * np.maximum(abs(costs), abs(trace.cost_mean)).cumsum(axis=2)
    points = np.asarray(trials.curve.round, int) - 1
    off = np.zeros(spent.shape, bool)
    off[:, :, points] = _above(
        abs(spent[:, :, points] - trials.curve.spent), rounding[:, :, points]
    )
    off[:, :, -1] |= _above(abs(spent[:, :, -1] - trials.spent), rounding[:, :, -1])
    yield "ledger_matches_costs", off, "the ledger differs from the sum of the observed costs"

    if trials.constraints is not None:
        yield _violation_finding(trials, trace, eps)

    if (law := trials.queue_law) is not None:
        gain, target = (np.asarray(x)[:, None, None] for x in (law.gain, law.target))
        moving = (paid & (t >= np.asarray(law.start)[:, None, None]))[..., None]
        each = *_charged(trials, trace), before, queue
        estimate, sizes, before, queue = (x[..., : gain.shape[-1]] for x in each)
        excess = moving * gain * (estimate - target)
        rounding = eps * moving * (before + abs(gain) * (sizes + abs(target)))
        yield from _queue_findings(before, queue, excess, rounding)


def _queue_findings(
    before: np.ndarray, after: np.ndarray, excess: np.ndarray, rounding: np.ndarray
) -> Iterator[_Finding]:
    """The recursion implies the other two, so it is last, and an error names the worst failure."""
    yield (
        "queue_covers_overspend",
        _above(_running(excess - rounding), after),
        "the queue must cover the overspend, Q ≥ Σ(č − b), as the AUPD paper's eq. 10 assumes",
        after,
        excess.cumsum(axis=2),
    )
    drift = (after**2 - before**2) / 2
    bound = before * excess + excess**2 / 2 + rounding * (before + after + abs(excess))
    yield (
        "drift_bound",
        _above(drift.sum(axis=3), bound.sum(axis=3)),
        "the AUPD paper's drift bound must hold: the rise in ‖Q‖²/2 ≤ Q·(č − b) + ‖č − b‖²/2",
        drift.sum(axis=3),
        (before * excess + excess**2 / 2).sum(axis=3),
    )
    yield (
        "queue_recursion",
        _above(abs(after - np.maximum(before + excess, 0)), rounding),
        "the queue must follow Q ← [Q + č − b]⁺, which is the AUPD paper's eq. 7",
        after,
        np.maximum(before + excess, 0),
    )
