"""Outcomes far outside their range: booked in full, but limited before the policy learns them."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from cbwk_jax.agent.accounts.account import UNITS
from cbwk_jax.agent.choices import KeptChoice
from cbwk_jax.types import Spec, span

_FAR, _FURTHEST_TAUGHT = 3, 10  # distances beyond the range, in lengths of the range
_PLAYS_PER_LENGTH = 4  # so that one outcome moves its arm's mean by a quarter of the range at most


def fences(spec: Spec) -> list[tuple[float, float]]:
    """For the reward and each cost, the bounds outside which a value is an outlier."""
    ranges = np.asarray(spec.ranges, float)
    low, high = ranges.T + _FAR * span(ranges) * [[-1], [1]]
    return list(zip(low.tolist(), high.tolist(), strict=True))


@dataclass(slots=True)
class Outliers:
    """Counts outliers. `running` has each `[target, arm]` whose latest value was one."""

    count: int = 0
    running: list[list[int]] = field(default_factory=list)

    def _taught(self, spec: Spec, target: int, arm: int, value: float, plays: int) -> float | None:
        """The value for the policy to learn, or None if it must learn nothing.

        An outlier is kept if the arm has so many plays that it does no harm. A second one in a row
        is probably a real change, so it is only capped. Otherwise a favourable outlier becomes the
        end of the range, and an unfavourable one gives None: the arm would never be retried.
        """
        (low, high), key = np.asarray(spec.ranges[target], float).tolist(), [target, arm]
        end, length = min(max(value, low), high), high - low or 1.0
        excess, is_repeated = abs(value - end) / length, key in self.running
        if is_repeated:
            self.running.remove(key)
        # The range may bound only the mean of a 0/1 reward, so a 1 is no outlier.
        is_success = target == 0 and value == 1 and low >= 0
        if excess <= _FAR or is_success:
            return value
        self.count += 1
        self.running.append(key)
        if excess <= (most := max(plays / _PLAYS_PER_LENGTH, is_repeated * _FURTHEST_TAUGHT)):
            return value
        if is_repeated:
            return end + (value - end) * most / excess
        is_unfavourable = value > high if target else value < low
        return None if is_unfavourable else end

    def limit(self, spec: Spec, choice: KeptChoice, part: str, plays: int) -> None:
        """Replace the choice's new reward or cost by the value for the policy, keeping both."""
        reported, costs = getattr(choice, part), [x / UNITS for *_, x in choice.reservations]
        values = {0: reported} if part == "reward" else dict(enumerate(reported, 1))
        estimates = [choice.reward_estimate, *(costs or [0.0] * spec.n_resources)]
        taught = {k: self._taught(spec, k, choice.arm, x, plays) for k, x in values.items()}
        if taught == values:
            return
        choice.outliers = {**(choice.outliers or {}), part: reported}
        if None in taught.values():
            own = "reward" if part == "reward" else "costs"
            choice.outliers["untaught"] = [*choice.outliers.get("untaught", ["all"]), own]
        told = [estimates[k] if x is None else x for k, x in taught.items()]
        setattr(choice, part, told[0] if part == "reward" else told)
