"""What an agent knows of an arm's costs, and a safe bound on the sum of those that are open."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

KNOWN = 30.0  # costs, before which an arm may yet cost the top of the range
_WINDOW, _RECENT = 1000.0, 20.0  # costs, in the long and the short running mean
_SURPRISE = 2  # times the greatest cost so far
_DEVIATIONS = 2.5


@dataclass(slots=True)
class ArmCosts:
    """Running statistics of one arm's costs in one resource, whose range reaches up to `top`.

    Attributes:
        surprises: How many costs were far above all before them, and above the range.
        n_open: This period's choices whose costs have yet to come.
        usual: The mean to plan with. For an arm that is not yet known, it leans towards `most`.
        most: The greatest cost to plan with.
        spent: Since the start, in the accounts' units.
        drawn: The sum of the costs whose requests stated that they may draw on this resource.
        drawn_sizes: That of those outcomes' sizes over all resources.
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

    def hear(self, cost: float) -> None:
        """One surprise may be a wrong price, and is passed over. A second is a change of price."""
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

    def reconsider(self, budget: float) -> None:
        """Forget costs that would keep the arm from ever being played, and so from correcting."""
        if self.greatest > max(_SURPRISE * self.top, budget / 2):
            self.mean = self.variance = self.greatest = self.recent = self.count = 0
            self.plan()

    def variance_of_sum(self, n: int) -> float:
        """Of n costs, counting the error of their estimated mean."""
        return self.variance * n * (1 + n / max(self.count, 1))


class OpenCosts(NamedTuple):
    """Of the sum of open costs. The `jump` is the most by which one of them could pass its mean."""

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
        """The mean plus 2.5 deviations or one jump, but no more than the greatest costs."""
        margin = max(_DEVIATIONS * math.sqrt(max(self.variance, 0)), self.jump)
        return min(self.most, self.mean + margin)
