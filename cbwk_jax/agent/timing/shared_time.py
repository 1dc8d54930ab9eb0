"""The time that workers share, when one of their clocks may be wrong.

A clock that is far ahead looks like a long pause, so it is believed at first. If a later call has a
time from before that jump, the shared time goes back, and the clock that is ahead is ignored from
then on. A clock that is far behind is ignored too. So that no mistake lasts, an ignored clock takes
over once it has been the only one to call for a whole period.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

LEAST_TOLERANCE = 60.0  # seconds
_LATEST = 3e10  # seconds since 1970, in about the year 2900


@dataclass(slots=True)
class SharedTime:
    """The agreed time. It is derived from the events alone, so every worker has the same.

    Attributes:
        latest: The latest time of a request, an expiry or a new period.
        longest_step: The longest gap between two such times, which bounds a wrong clock's jump.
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
        """The time and data of the `clock` event for an untrusted reading, if one is needed."""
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
