"""Outcomes far outside their range. They are booked in full, but one must not spoil the policy."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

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

    def believed(self, spec: Spec, target: int, arm: int, value: float, plays: int) -> float:
        """The value to teach. A lone outlier counts as the end of the range, unless its arm has
        been played so often that it does no harm. One that repeats counts for more."""
        (low, high), key = np.asarray(spec.ranges[target], float).tolist(), [target, arm]
        end, length = min(max(value, low), high), high - low or 1.0
        excess, is_repeated = abs(value - end) / length, key in self.running
        if is_repeated:
            self.running.remove(key)
        if excess <= _FAR:
            return value
        self.count += 1
        self.running.append(key)
        harmless = plays / _PLAYS_PER_LENGTH
        taught = max(harmless, _FURTHEST_TAUGHT) if is_repeated else harmless * (excess <= harmless)
        return value if excess <= taught else end + (value - end) * taught / excess
