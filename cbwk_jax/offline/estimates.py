"""What both estimators share: a log's rows as a policy sees them, and their kind of answer."""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from cbwk_jax.core.arrays import take
from cbwk_jax.data.logs import Log
from cbwk_jax.engine.steps import build_observation
from cbwk_jax.types import Observation, Policy, Spec, component

INVALID = "the policy met a NaN, or an arm that it cannot play"
_MOST_ERRORS = 4.0  # standard errors, by which weights may miss their mean


class UnanswerableError(Exception):
    """The log cannot say what this policy would have done."""


class Answer(NamedTuple):
    """Mean totals, half of the reward's 95% interval, and the `rows` that it is worth."""

    reward: float
    half_width: float
    spent: np.ndarray
    rounds: float
    rows: float


@component
class Contexts:
    features: Array
    available: Array | None

    @staticmethod
    def of(log: Log) -> Contexts:
        return Contexts(log.features, log.available)  # type: ignore[arg-type]

    def observation(
        self, policy: Policy, spec: Spec, row: Array, round: Array, remaining: Array
    ) -> Observation:
        features, available = jax.tree.map(lambda x: take(x, row), (self.features, self.available))
        return build_observation(policy, spec, features, round, remaining, available=available)


def weights_fault(weights: np.ndarray, expected: np.ndarray | float, what: str) -> str:
    """E[1(a)/p] = 1 holds only if the logger could pick a in every context, with that p."""
    gaps = weights - expected
    if abs(gaps.mean()) <= _MOST_ERRORS * gaps.std() / len(gaps) ** 0.5 + 1e-3:
        return ""
    return (
        f"the weights 1/p of {what} average {weights.sum() / np.sum(expected + 0 * weights):.2f} "
        "and not 1, so the logger ruled it out in some contexts or its probabilities are wrong"
    )
