"""Statistics of each arm's costs, and a safe bound on the total cost of the open choices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

KNOWN = 30.0  # until an arm has this many costs, assume it may cost the top of the range
_WINDOW, _RECENT = 1000.0, 20.0  # the number of costs in the long and the short running mean
_SURPRISE = 2  # a cost is a surprise above this multiple of the greatest so far
_DEVIATIONS = 2.5


@dataclass(slots=True)
class ArmCosts:
    """Running statistics of one arm's costs in one resource, whose range ends at `top`.

    Attributes:
        surprises: How many costs were far above both the range and all earlier costs.
        n_open: This period's choices of the arm that await a cost.
        usual: The mean to plan with. It leans towards `most` while `count` is below `KNOWN`.
        most: The greatest cost to plan with.
        spent: The arm's spending since the start, in `UNITS`.
        drawn: The sum of its costs on requests whose own `greatest_cost` allowed this resource.
        drawn_sizes: The sum of those requests' scaled costs over all resources.
    """

    top: float
    mean: float = 0.0
    variance: float = 0.0
    greatest: float = 0.0
    count: float = 0
    recent: float = 0.0
    surprises: int = 0
    n_open: int = 0
    usual: float = 0.0
    most: float = 0.0
    spent: int = 0
    drawn: float = 0.0
    drawn_sizes: float = 0.0

    @staticmethod
    def of(top: float, mean: float, deviation: float, greatest: float, count: float) -> ArmCosts:
        return ArmCosts(top, mean, deviation**2, greatest, min(count, _WINDOW), mean)

    def __post_init__(self) -> None:
        self.plan()

    def plan(self) -> None:
        usual, most, rise = self.mean, self.greatest, self.recent - self.mean
        if rise > 0.0 and rise * rise * _RECENT > 4.0 * self.variance:  # more than chance explains
            usual = self.recent
        if self.count < KNOWN:
            most = max(most, self.top)
            usual += (1 - self.count / KNOWN) * (most - usual)
        self.usual, self.most = usual if usual > 0.0 else 0.0, most

    def observe(self, cost: float) -> None:
        """Add a cost. A first surprise may be an error and is skipped; a second is a new price."""
        if cost > self.greatest:
            if cost > _SURPRISE * self.greatest:
                if cost > _SURPRISE * self.top:
                    self.surprises += 1
                    if self.surprises == 1:
                        return
                self.count = 0  # the costs so far say little about those to come
            self.greatest = cost
        self.count = n = self.count + 1.0 if self.count < _WINDOW else _WINDOW
        step = cost - self.mean
        self.mean = mean = self.mean + step / n
        self.variance += (step * (cost - mean) - self.variance) / n
        self.recent += (cost - self.recent) / (n if n < _RECENT else _RECENT)
        self.plan()

    def forget_if_prohibitive(self, budget: float) -> None:
        """Forget costs so high that the arm would never be played again to correct them."""
        if self.greatest > max(_SURPRISE * self.top, budget / 2):
            self.mean = self.variance = self.greatest = self.recent = self.count = 0
            self.plan()

    def variance_of_sum(self, n: int) -> float:
        """The variance of a sum of n costs, including the error of their estimated mean."""
        return self.variance * n * (1 + n / max(self.count, 1))


class OpenCosts(NamedTuple):
    """Statistics of the sum of open costs. `jump` is the most that one may exceed its mean by."""

    most: float
    mean: float
    variance: float
    jump: float

    @staticmethod
    def of(arms: Sequence[ArmCosts], held: float) -> OpenCosts:
        most = mean = variance = jump = 0.0
        for arm in arms:
            if n := arm.n_open:
                most, mean = most + n * arm.most, mean + n * arm.usual
                variance, jump = variance + arm.variance_of_sum(n), max(jump, arm.most - arm.usual)
        return OpenCosts(most, max(mean, held), variance, jump)

    def with_another(self, arm: ArmCosts, held: float) -> OpenCosts:
        added = arm.variance_of_sum(arm.n_open + 1) - arm.variance_of_sum(arm.n_open)
        jump = max(self.jump, arm.most - held)
        return OpenCosts(self.most + arm.most, self.mean + held, self.variance + added, jump)

    @property
    def bound(self) -> float:
        """The mean plus the larger of 2.5 standard deviations and one `jump`, capped at `most`."""
        margin = max(_DEVIATIONS * math.sqrt(max(self.variance, 0)), self.jump)
        return min(self.most, self.mean + margin)
