"""Counting an agent's rounds against a forecast, which may be revised or exceeded."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field

from cbwk_jax.core.periods import period_start

_REMEMBERED = 7  # periods


@dataclass(slots=True)
class Clock:
    """`horizon` rounds are expected from round `start` on. The current `period` ends at `end`.

    Once the forecast is revised or exceeded, the policy replans in round `next_plan`. `lengths` has
    the number of rounds between each two of the latest refills.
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
        """`lengths` plus this period's. A first period may be partial, so gets at least `guess`."""
        if not (length := self.round - self.start):
            return self.lengths
        return [*self.lengths, length if self.lengths else max(length, guess)][-_REMEMBERED:]

    def forecast(self, guess: int) -> int:
        """The next period's requests. It rises at once, since a low forecast causes refusals."""
        lengths = self.recent_lengths(guess) or [guess]
        return min(max(lengths[-1], statistics.median_low(lengths)), 2**30)

    def turns(self) -> bool:
        """Begin the next period if it is due, and return whether it was."""
        if is_due := self.period + 1 < self.periods and self.round >= self.end:
            self.period += 1
            self.end = self._period_end()
        return is_due

    def rounds_left(self) -> int:
        """The rounds left in this period. If traffic has exceeded it by n, plan for n more."""
        left = self.end - self.round
        return left if left > 0 else min(1 - left, 2**30)

    def rounds_left_in_all(self) -> int:
        return max(self.start + self.horizon - self.round, self.rounds_left())

    def planned(self) -> None:
        """Replan after a quarter of the rounds played or of those left, whichever are fewer."""
        self.next_plan = self.round + max(min(self.round, self.rounds_left()) // 4, 1)
