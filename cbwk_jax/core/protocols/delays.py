"""Delays of feedback. With a delay of D, round t's outcome is known before round t + D + 1."""

from __future__ import annotations

from jax import Array

from cbwk_jax.core.arrays import take
from cbwk_jax.core.component import component, static
from cbwk_jax.core.draws import Draws


@component
class Delay:
    """A delay of `longest` rounds or, if there are `choices`, one of them drawn uniformly.

    Only the share `observed` of the outcomes ever arrives. None means that all do.
    """

    longest: int = static()
    choices: Array | None = None
    observed: Array | None = None

    @property
    def is_late(self) -> bool:
        """Whether an outcome may still be unknown when its round ends."""
        return self.longest > 0 or self.observed is not None

    def arrives(self, draws: Draws, stream: str) -> Array | None:
        """Draw whether this round's outcome ever arrives. None if every outcome does."""
        return None if self.observed is None else draws.uniform(stream) < self.observed

    def drawn(self, draws: Draws, stream: str) -> Array | int:
        if self.choices is None:
            return self.longest
        return take(self.choices, draws.integers(stream, len(self.choices)))


@component
class Delays:
    """The delay of the `reward`, and that of the `cost` in all resources."""

    reward: Delay
    cost: Delay

    @property
    def longest(self) -> int:
        return max(self.reward.longest, self.cost.longest)

    @property
    def differ(self) -> bool:
        """Whether a round's reward and its costs may arrive in different rounds."""
        drawn = self.reward.choices, self.cost.choices, self.reward.observed
        is_random = any(each is not None for each in drawn)
        return is_random or self.reward.longest != self.cost.longest
