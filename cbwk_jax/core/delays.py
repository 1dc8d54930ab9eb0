"""How late feedback comes. With a delay of D, round t's is known when round t + D + 1 decides."""

from __future__ import annotations

from jax import Array

from cbwk_jax.core.arrays import take
from cbwk_jax.core.component import component, static
from cbwk_jax.core.draws import Draws


@component
class Delay:
    """`longest` rounds, or one of the `choices`, each as likely as the others."""

    longest: int = static()
    choices: Array | None = None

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
        is_random = self.reward.choices is not None or self.cost.choices is not None
        return is_random or self.reward.longest != self.cost.longest
