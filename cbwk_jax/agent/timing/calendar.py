"""Calendar periods, and a forecast of how many requests the current period has left."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

LENGTHS = {"hour": 3600, "day": 86_400, "week": 604_800, "month": 2_629_746}  # mean seconds
_BINS = 48  # into which a period is cut
_PRIOR_REQUESTS = 20  # the weight of the usual traffic level against the observed arrivals
_EVEN_SHARE = 0.1  # the weight of a flat profile, so that no hour is forecast to be empty
_TOLERANCE = 0.05  # the relative error at which a forecast is replaced


def period_around(now: float, every: str, timezone: str) -> tuple[float, float]:
    """The bounds of the period at `now`. Weeks start on Monday; a day may have 23 or 25 hours."""
    local = datetime.fromtimestamp(now := math.floor(now), zone := ZoneInfo(timezone))
    if every == "hour":
        start = now - 60 * local.minute - local.second
        return start, start + 3600
    first = local.date()
    if every == "month":
        first = first.replace(day=1)
        following = (first + timedelta(31)).replace(day=1)
    else:
        first -= timedelta(first.weekday() if every == "week" else 0)
        following = first + timedelta(7 if every == "week" else 1)
    begins, ends = (datetime.combine(day, time(), zone).timestamp() for day in (first, following))
    return begins, ends


def periods_between(first: float, second: float, every: str) -> int:
    """The number of periods between two starts. Lengths vary too little to round wrongly."""
    return round((second - first) / LENGTHS[every])


@dataclass(slots=True)
class Traffic:
    """The arrivals of requests in the period from `start` to `end`, counted from the time `since`.

    Attributes:
        usual: The number of requests that a whole period is expected to have.
        counts: This period's requests in each bin of time.
        profile: The share of a period's requests that fell into each bin, averaged over periods.
        n_periods: The number of whole periods in that average.
        check_round: The forecast is next checked in this round, or at `check_time` if sooner.
        jumped_from: The end of the last period before the latest jump over whole periods.
        longest_jump: In periods. A wrong clock cannot have granted more budgets than this.
        taken_back: How many periods' budgets were withdrawn when the time last went back.
    """

    start: float
    end: float
    since: float
    usual: float
    counts: list[int] = field(default_factory=lambda: [0] * _BINS)
    profile: list[float] = field(default_factory=lambda: [1 / _BINS] * _BINS)
    n_periods: int = 0
    check_round: int = 0
    check_time: float = 0.0
    jumped_from: float = 0.0
    longest_jump: int = 0
    taken_back: int = 0

    def _place(self, now: float) -> float:
        return min(max(_BINS * (now - self.start) / (self.end - self.start), 0.0), _BINS - 1e-9)

    def count(self, now: float) -> None:
        self.counts[int(self._place(now))] += 1

    def _share_before(self, place: float) -> float:
        whole = int(place)
        learned = sum(self.profile[:whole]) + self.profile[whole] * (place - whole)
        return (1 - _EVEN_SHARE) * learned + _EVEN_SHARE * place / _BINS

    def expected(self, now: float) -> int:
        """The number of requests still to come, plus a reserve of two standard deviations.

        The traffic level is estimated from the latest arrivals, over a window as long as the time
        left.
        """
        place = self._place(now)
        first = max(int(place - max(_BINS - place, 2)), 0)
        past = self._share_before(place)
        watched = max(past - self._share_before(max(first, self._place(self.since))), 0)
        prior = max(_PRIOR_REQUESTS, 0.02 * self.usual * (1 - past))
        level = (sum(self.counts[first:]) + prior) / (watched + prior / self.usual)
        left = level * (1 - past)
        return min(math.ceil(left + 2 * math.sqrt(left) + 3), 2**30)

    def revised(self, now: float, round: int, left: int) -> int | None:
        """A new forecast of the requests to come, or None while `left` is close enough."""
        if round < self.check_round and now < self.check_time:
            return None
        expected = self.expected(now)
        self.check_round = round + max(int(_TOLERANCE * expected), 1)
        self.check_time = now + _TOLERANCE * (self.end - now)
        return expected if abs(expected - left) > _TOLERANCE * expected else None

    def begin(self, start: float, end: float, usual: float) -> None:
        if (total := sum(self.counts)) and self.since <= self.start:
            weight = max(1 / (self.n_periods + 1.5), 0.25) * total / (total + 100)
            pairs = zip(self.profile, self.counts, strict=True)
            self.profile = [(1 - weight) * old + weight * n / total for old, n in pairs]
            self.n_periods += 1
        self.start, self.end, self.since, self.usual = start, end, start, usual
        self.counts, self.check_round = [0] * _BINS, 0
