"""What all estimators share: the run that is asked about, and their kind of answer."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from cbwk_jax.core.arrays import take
from cbwk_jax.data.logs import Log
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

    The reward's 95% interval has this `half_width`, and may reach further `above`.
    """

    reward: float
    half_width: float
    spent: np.ndarray
    rounds: float
    rows: float
    above: float = 0.0
    note: str = ""


def spendable(remaining: Any, allowance: Any) -> Any:
    """It is never below 0, since a free arm can always be paid for."""
    return (remaining + _ROUNDING * allowance).clip(0)


def payable(greatest: Any, spendable: Any) -> Any:
    """`[..., A]`: an arm's greatest cost must fit, as in an `Agent` that has no choice open."""
    return (greatest <= spendable[..., None, :]).all(axis=-1)


def reward_span(spec: Spec) -> float:
    return float(span(np.asarray(spec.ranges)[0]))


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
