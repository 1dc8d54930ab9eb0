"""Estimating a period's total reward when only a random sample of the rewards arrives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.protocols.messages import NINETY_PERCENT
from cbwk_jax.types import Constraints


@jax.tree_util.register_dataclass
@dataclass(slots=True)
class Grades:
    """A period has `asked` for n rewards, of which g have arrived and so are `graded`.

    Like `PendingCosts`, it holds arrays or plain numbers, and its methods change it in place.

    Attributes:
        errors: Σe, for the errors e of the graded rewards' estimates. `squares` is Σe².
        told: How much of the `unheard_error` has been added to the policy's feedback so far.
    """

    asked: Any = 0
    graded: Any = 0
    errors: Any = 0.0
    squares: Any = 0.0
    told: Any = 0.0

    def add(self, error: Any, weight: Any = 1) -> None:
        self.graded += weight
        self.errors += (weighted := weight * error)
        self.squares += weighted * error

    @property
    def _ungraded_per_graded(self) -> Any:
        """(n − g)/g, or 0 before the first grade."""
        is_known = (self.graded > 0) & (self.asked > self.graded)
        return is_known * (self.asked - self.graded) / (self.graded + (self.graded == 0))

    @property
    def unheard_error(self) -> Any:
        """(n − g) ē: by how much the ungraded rewards are expected to exceed their estimates."""
        return self._ungraded_per_graded * self.errors

    def standard_error(self, scale: Any) -> Any:
        """The standard error of the period's total reward, s √(n (n − g)/g).

        A few equal grades would suggest no noise, so s² also counts one error of half the `scale`.
        """
        graded = self.graded + (self.graded == 0)
        variance = (abs(self.squares - self.errors**2 / graded) + scale**2 / 4) / graded
        return (variance * self.asked * self._ungraded_per_graded) ** 0.5

    def tell(self, is_played: Any = True) -> Any:
        """The correction to add to this round's feedback: g/n of the untold `unheard_error`.

        If all of it were added at once, the first grade would count n times.
        """
        share = self.graded / (self.asked + (self.asked == 0))
        part = is_played * share * (self.unheard_error - self.told)
        self.told += part
        return part


def sure_slack(constraints: Constraints, sums: Array, rounds: Any, standard_error: Array) -> Array:
    """The slack at the unfavourable end of the 90% interval of the reward, which is `sums[0]`."""
    weights = abs(constraints.uses(jnp.zeros(len(sums)).at[0].set(1.0)))
    return constraints.slack(sums, rounds) - NINETY_PERCENT * standard_error * weights
