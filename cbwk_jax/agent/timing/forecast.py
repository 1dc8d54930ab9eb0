"""An agent's rounds, against a forecast that may be revised or passed."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field

from cbwk_jax.core.periods import period_start

_REMEMBERED = 7  # periods


@dataclass(slots=True)
class Clock:
    """`horizon` rounds are expected from round `start` on, and this `period` lasts until `end`.

    Once traffic has left the first schedule, the policy plans again in round `next_plan`.
    `lengths` are the rounds between the latest refills.
    """

    horizon: int
    periods: int
    end: int
    next_plan: int
    round: int = 0
    start: int = 0
    period: int = 0
    refitted: int = -1
    lengths: list[int] = field(default_factory=list)

    @staticmethod
    def of(horizon: int, periods: int) -> Clock:
        return Clock(horizon, periods, end=period_start(1, horizon, periods), next_plan=horizon)

    def _period_end(self) -> int:
        return self.start + period_start(self.period + 1, self.horizon, self.periods)

    def expect(self, start: int, horizon: int) -> None:
        self.start, self.horizon, self.next_plan = start, horizon, max(self.round, 1)
        self.end = self._period_end()

    def recent_lengths(self, guess: int) -> list[int]:
        """With the period that now ends. The first may be partial, so counts as the `guess`."""
        if not (length := self.round - self.start):
            return self.lengths
        return [*self.lengths, length if self.lengths else max(length, guess)][-_REMEMBERED:]

    def forecast(self, guess: int) -> int:
        """Of the next period. It rises at once, since one that is too low refuses requests."""
        lengths = self.recent_lengths(guess) or [guess]
        return min(max(lengths[-1], statistics.median_low(lengths)), 2**30)

    def turns(self) -> bool:
        """Begin the next period, if it is due."""
        if is_due := self.period + 1 < self.periods and self.round >= self.end:
            self.period += 1
            self.end = self._period_end()
        return is_due

    def rounds_left(self) -> int:
        """If traffic has passed the end by n requests, plan for n more."""
        left = self.end - self.round
        return left if left > 0 else min(1 - left, 2**30)

    def rounds_left_in_all(self) -> int:
        return max(self.start + self.horizon - self.round, self.rounds_left())

    def planned(self) -> None:
        """As on the schedule, a quarter of the rounds played or left pass until the next plan."""
        self.next_plan = self.round + max(min(self.round, self.rounds_left()) // 4, 1)
