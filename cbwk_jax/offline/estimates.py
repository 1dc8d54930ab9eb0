"""What all estimators share: the run that is asked about, and their kind of answer."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from cbwk_jax.core.arrays import take
from cbwk_jax.data.logs.log import Log
from cbwk_jax.engine.steps import build_observation
from cbwk_jax.types import Observation, Policy, Problem, Spec, component, span

INVALID = "the policy met a NaN, or an arm that it cannot play"
_ROUNDING = 3e-7  # of a budget, so that in float32 ten times 0.1 fits into 1


class UnanswerableError(Exception):
    """The log cannot say what this policy would have done."""


class Question(NamedTuple):
    """A run, whose `stop` is `"fallback"` or `"strict"`, or `"never"` if it has no budgets.

    `greatest` is each arm's greatest cost, `[A, K]`.
    """

    problem: Problem
    stop: str
    greatest: np.ndarray


class Answer(NamedTuple):
    """Mean totals, and the `rows` that they are worth.

    The reward's 95% interval has this `half_width`, and may reach further `above`. With
    constraints, it has the runs' mean `violation` `[C]`, and the share that `met` them all.
    """

    reward: float
    half_width: float
    spent: np.ndarray
    rounds: float
    rows: float
    above: float = 0.0
    note: str = ""
    violation: np.ndarray | None = None
    met: float = np.nan


def spendable(remaining: Any, allowance: Any) -> Any:
    """It is never below 0, since a free arm can always be paid for."""
    return (remaining + _ROUNDING * allowance).clip(0)


def payable(greatest: Any, spendable: Any) -> Any:
    """`[..., A]`: an arm's greatest cost must fit, as in an `Agent` that has no choice open."""
    return (greatest <= spendable[..., None, :]).all(axis=-1)


def _reward_ends(log: Log) -> np.ndarray:
    """The least and the most that a played arm is known to earn. A range's 0 is only a default."""
    ends = np.asarray(log.spec.ranges[0], float)
    known = np.append(log.outcomes[log.arms < log.spec.n_arms, 0], ends[ends != 0])
    return np.array([known.min(), known.max()] if len(known) else [0.0, 0.0])


def _are_equal(ends: np.ndarray) -> bool:
    return np.ptp(ends) <= _ROUNDING * abs(ends).max()


def possible_rewards(log: Log) -> np.ndarray:
    """Likewise for any round, which may earn 0. Rewards that are all equal show no limits."""
    low, high = ends = _reward_ends(log)
    if _are_equal(ends):
        return np.array([0.0 if low >= 0 else -np.inf, np.inf if high >= 0 else 0.0])
    return np.array([min(low, 0.0), max(high, 0.0)])


def reward_spread(log: Log) -> float:
    """How far a played arm's reward may lie from the usual, whatever is added to all rewards."""
    ends = _reward_ends(log)
    return float(span(np.asarray(log.spec.ranges)[0]) if _are_equal(ends) else np.ptp(ends))


def unseen_share(rows: float) -> float:
    """By the rule of three, an outcome that so many rows never showed may still be this likely."""
    return 3 / max(rows, 3)


def padded(rows: np.ndarray) -> np.ndarray:
    """Up to a round length, so that logs of about one size share their compiled code."""
    step = max(2 ** (len(rows).bit_length() - 3), 1024)
    return np.pad(rows, [(0, -len(rows) % step)] + [(0, 0)] * (rows.ndim - 1))


@component
class Contexts:
    features: Array
    available: Array | None

    @staticmethod
    def of(log: Log) -> Contexts:
        return jax.tree.map(padded, Contexts(log.features, log.available))  # type: ignore[arg-type]

    def observation(
        self,
        policy: Policy,
        spec: Spec,
        row: Array,
        round: Array,
        remaining: Array,
        allowed: Array | None = None,
        slack: Array | None = None,
    ) -> Observation:
        """With `allowed`, only those of the row's arms are available."""
        features, available = jax.tree.map(lambda x: take(x, row), (self.features, self.available))
        if allowed is not None:
            available = allowed if available is None else available & allowed
        if spec.constraints and slack is None:
            slack = spec.constraints.rates * 0
        shown = features, round, remaining
        return build_observation(policy, spec, *shown, available=available, row=row, slack=slack)
