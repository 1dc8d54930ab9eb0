"""What a policy knows about an environment whose arms are bids."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core.arrays import take
from cbwk_jax.core.component import component, static

_EXACT = 2**24  # float32 holds every whole number up to here


def rounding_of(amounts: Any) -> Any:
    """The most that rounding may have taken off each amount: in float32, 0.53 × 100 is not 53."""
    return 3 * np.finfo(amounts.dtype).eps * amounts


@component
class Auction:
    """The rules of an auction. The arms are rising `bids`, and the one feature is a win's value.

    A bid wins if it is at least the market price. The winner pays its bid if `is_first_price`, and
    otherwise the market price, from the one resource. Make one with `Auction.of`. If the bids are
    consecutive whole numbers, that sets `first` to the lowest, so that look-ups need no search.
    If it `caps_bids`, the engine lowers a bid to the greatest that the budget still covers.
    """

    bids: Array
    is_first_price: bool = static()
    first: int | None = static(default=None)
    caps_bids: bool = static(default=False, kw_only=True)

    @staticmethod
    def of(bids: np.ndarray, is_first_price: bool) -> Auction:
        is_consecutive = (bids == np.floor(bids[0]) + np.arange(len(bids))).all()
        first = int(bids[0]) if is_consecutive and bids[-1] <= _EXACT else None
        return Auction(bids.copy(), is_first_price, first)  # type: ignore[arg-type]

    def bid(self, arm: Array) -> Array:
        """The bid that this arm places. The arm must not be the null arm."""
        if self.first is None:
            return take(self.bids, arm)
        return jnp.asarray(arm + self.first, self.bids.dtype)

    def greatest_within(self, amount: Array) -> Array:
        """The arm with the greatest bid up to this amount, or the null arm if there is none."""
        n, arm = len(self.bids), jnp.int32(0)
        if self.first is not None:
            arm = jnp.minimum(amount, self.first + n - 1).astype(jnp.int32) - self.first
            return jnp.where(self.first <= amount, arm, n)
        for bit in reversed(range((n - 1).bit_length())):
            tried = jnp.minimum(arm + (1 << bit), n - 1)
            arm = jnp.where(take(self.bids, tried) <= amount, tried, arm)
        return jnp.where(self.bids[0] <= amount, arm, n)
