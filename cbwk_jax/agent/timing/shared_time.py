"""The time that workers share, when one of their clocks may be wrong.

A clock that runs far ahead looks like a long pause, so it is believed at first. If a later call
comes from before that jump, the time goes back, and the clock that is ahead is ignored from then
on. So is one that is far behind. An ignored clock takes over once it has been the only one for a
whole period, so no mistake lasts.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

LEAST_TOLERANCE = 60.0  # seconds
_LATEST = 3e10  # seconds since 1970, in about the year 2900


@dataclass(slots=True)
class SharedTime:
    """It follows from the events alone.

    Attributes:
        latest: The latest time of a request, an expiry or a new period.
        longest_step: Between two of those. A wrong clock can have moved the time by no more.
        lead: How far the ignored clock is ahead, or 0.
        ignored: The first reading that was ignored since the time last moved.
    """

    latest: float
    longest_step: float = 0.0
    lead: float = 0.0
    ignored: float | None = None

    def note(self, time: float) -> None:
        if (step := time - self.latest) > 0:
            self.latest, self.ignored = time, None
            if step > self.longest_step:
                self.longest_step = step

    def trusts(self, reading: float, tolerance: float) -> bool:
        if not abs(reading) < _LATEST:
            raise ValueError(f"the clock must give the seconds since 1970, got {reading:g}")
        step = reading - self.latest
        is_ahead = self.lead - min(tolerance, self.lead / 2) < step < 1.5 * self.lead
        return step >= -tolerance and not is_ahead

    def verdict(self, reading: float, tolerance: float) -> tuple[float, dict[str, Any]] | None:
        """For a reading that it does not trust: the time and data of a `clock` event, if due."""
        data = {"reading": reading}
        if 0 < self.latest - reading <= self.longest_step + tolerance:
            return reading, data | {"verdict": "jump undone"}
        if self.ignored is None or reading < self.ignored - tolerance:
            return self.latest, data | {"verdict": "ignored"}
        if reading - self.ignored >= tolerance:
            return reading - tolerance, data | {"verdict": "takes over"}
        return None

    def move_to(self, time: float) -> None:
        step, self.latest, self.ignored = time - self.latest, time, None
        self.longest_step, self.lead = max(step, 0.0), max(-step, 0.0)
