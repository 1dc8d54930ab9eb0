"""Outcomes far outside their range. They are booked in full, but one must not spoil the policy."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from cbwk_jax.agent.accounts.account import UNITS
from cbwk_jax.agent.choices import KeptChoice
from cbwk_jax.types import Spec, span

_FAR, _FURTHEST_TAUGHT = 3, 10  # lengths of the range, beyond its end
_PLAYS_PER_LENGTH = 4  # so that one outcome moves its arm's mean by a quarter of the range at most


def fences(spec: Spec) -> list[tuple[float, float]]:
    """For the reward and each cost, the values between which an outcome is ordinary."""
    ranges = np.asarray(spec.ranges, float)
    low, high = ranges.T + _FAR * span(ranges) * [[-1], [1]]
    return list(zip(low.tolist(), high.tolist(), strict=True))


@dataclass(slots=True)
class Outliers:
    """`running` lists each target and arm whose latest outcome was far outside its range."""

    count: int = 0
    running: list[list[int]] = field(default_factory=list)

    def believed(self, spec: Spec, target: int, arm: int, value: float, plays: int) -> float | None:
        """The value to teach. An outlier stands if its arm has been played so often that it does no
        harm, and one that repeats counts for much.

        Otherwise good news counts as the end of the range. Bad news gives None, to teach nothing,
        since the arm would not be played again to correct it.
        """
        (low, high), key = np.asarray(spec.ranges[target], float).tolist(), [target, arm]
        end, length = min(max(value, low), high), high - low or 1.0
        excess, is_repeated = abs(value - end) / length, key in self.running
        if is_repeated:
            self.running.remove(key)
        is_success = target == 0 and value == 1 and low >= 0  # the range is that of its chance
        if excess <= _FAR or is_success:
            return value
        self.count += 1
        self.running.append(key)
        if excess <= (most := max(plays / _PLAYS_PER_LENGTH, is_repeated * _FURTHEST_TAUGHT)):
            return value
        if is_repeated:
            return end + (value - end) * most / excess
        is_bad_news = value > high if target else value < low
        return None if is_bad_news else end

    def temper(self, spec: Spec, choice: KeptChoice, part: str, plays: int) -> None:
        """Put what the policy is to hear in place of the choice's new reward or cost."""
        reported, costs = getattr(choice, part), [x / UNITS for *_, x in choice.reservations]
        values = {0: reported} if part == "reward" else dict(enumerate(reported, 1))
        estimates = [choice.reward_estimate, *(costs or [0.0] * spec.n_resources)]
        believed = {k: self.believed(spec, k, choice.arm, x, plays) for k, x in values.items()}
        if believed == values:
            return
        choice.outliers = {**(choice.outliers or {}), part: reported}
        if None in believed.values():
            own = "reward" if part == "reward" else "costs"
            choice.outliers["untaught"] = [*choice.outliers.get("untaught", ["all"]), own]
        told = [estimates[k] if x is None else x for k, x in believed.items()]
        setattr(choice, part, told[0] if part == "reward" else told)
