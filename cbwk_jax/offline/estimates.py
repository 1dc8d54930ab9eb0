"""What all estimators share: the question, the answer, a policy's chances and the log's rewards."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from cbwk_jax.core.arrays import take
from cbwk_jax.core.program_hashes import digest
from cbwk_jax.data.logs.log import Log
from cbwk_jax.engine.steps import build_observation
from cbwk_jax.types import Observation, Policy, Problem, Spec, component, span

INVALID = "the policy met a NaN, or an arm that it cannot play"
_ROUNDING = 3e-7  # a relative tolerance, so that in float32 ten times 0.1 fits a budget of 1


class Chances(NamedTuple):
    """Row i has the probabilities `table[places[i]]`, `[A + 1]` with the null arm last.

    If they sum to less than 1, the rest is the probability that the request is refused.
    """

    table: np.ndarray
    places: np.ndarray

    @staticmethod
    def each(table: np.ndarray) -> Chances:
        return Chances(table, np.arange(len(table)))

    @property
    def hash(self) -> str:
        return digest(self.table.tobytes() + self.places.tobytes())

    @property
    def shares(self) -> np.ndarray:
        """Each action's mean probability."""
        return np.bincount(self.places, minlength=len(self.table)) @ self.table / len(self.places)

    @property
    def arms(self) -> list[int]:
        """The arms that have a positive probability in some row."""
        return np.flatnonzero(self.shares[:-1]).tolist()

    def of(self, actions: np.ndarray | int) -> np.ndarray:
        """Each row's probability `[n]` of one action, or of that row's entry in `actions`."""
        return self.table[self.places, actions]

    def of_any(self, arms: np.ndarray) -> np.ndarray:
        """Each row's total probability `[n]` of the arms in a boolean mask."""
        return (self.table[:, :-1] @ arms)[self.places]


class UnanswerableError(Exception):
    """The log cannot say what this policy would have done."""


class Question(NamedTuple):
    """The run to estimate. `stop` is `"fallback"`, `"strict"`, or without budgets `"never"`.

    `greatest` is each arm's greatest cost, `[A, K]`.
    """

    problem: Problem
    stop: str
    greatest: np.ndarray


class Answer(NamedTuple):
    """A run's estimated totals, with the effective sample size in `rows`.

    The reward's 95% interval is ± `half_width`, extended upwards by `above`. With constraints,
    `violation` `[C]` is the mean over runs, and `met` is the share of runs that met them all.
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
    """What remains, plus a tolerance. It is at least 0, so that a free arm is always affordable."""
    return (remaining + _ROUNDING * allowance).clip(0)


def payable(greatest: Any, spendable: Any) -> Any:
    """`[..., A]`: whether each arm's greatest cost fits, as in an `Agent` with no open choice."""
    return (greatest <= spendable[..., None, :]).all(axis=-1)


def _reward_ends(log: Log) -> np.ndarray:
    """The extreme rewards of the log and of its range, whose end at 0 is only a default."""
    ends = np.asarray(log.spec.ranges[0], float)
    known = np.append(log.outcomes[log.arms < log.spec.n_arms, 0], ends[ends != 0])
    return np.array([known.min(), known.max()] if len(known) else [0.0, 0.0])


def _are_equal(ends: np.ndarray) -> bool:
    return np.ptp(ends) <= _ROUNDING * abs(ends).max()


def possible_rewards(log: Log) -> np.ndarray:
    """Bounds on a round's reward, which include 0. Constant rewards show only their sign."""
    low, high = ends = _reward_ends(log)
    if _are_equal(ends):
        return np.array([0.0 if low >= 0 else -np.inf, np.inf if high >= 0 else 0.0])
    return np.array([min(low, 0.0), max(high, 0.0)])


def reward_spread(log: Log) -> float:
    """The width of the rewards' range, which does not change if a constant is added to them."""
    ends = _reward_ends(log)
    return float(span(np.asarray(log.spec.ranges)[0]) if _are_equal(ends) else np.ptp(ends))


def unseen_share(rows: float) -> float:
    """The rule of three: the 95% bound on the probability of an outcome that no row showed."""
    return 3 / max(rows, 3)


def padded(rows: np.ndarray) -> np.ndarray:
    """Pad the rows to a round number, so that logs of similar size share their compiled code."""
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
        """What the policy sees in a row. `allowed` further restricts the available arms."""
        features, available = jax.tree.map(lambda x: take(x, row), (self.features, self.available))
        if allowed is not None:
            available = allowed if available is None else available & allowed
        if spec.constraints and slack is None:
            slack = spec.constraints.rates * 0
        shown = features, round, remaining
        return build_observation(policy, spec, *shown, available=available, row=row, slack=slack)
