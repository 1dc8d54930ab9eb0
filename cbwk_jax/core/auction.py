"""What policies are told of a world whose arms are bids."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core.arrays import take
from cbwk_jax.core.component import component, static


@component
class Auction:
    """Says that the arms are these rising `bids`, and that the one feature is the value of a win.

    A bid wins if it is at least the market price. It pays itself if `is_first_price`, and else that
    price, in the one resource. `Auction.of` makes one.
    """

    bids: Array
    is_first_price: bool = static()
    is_consecutive: bool = static(default=False)

    @staticmethod
    def of(bids: np.ndarray, is_first_price: bool) -> Auction:
        """Consecutive whole numbers need no search."""
        is_consecutive = (bids == np.floor(bids[0]) + np.arange(len(bids))).all()
        return Auction(bids.copy(), is_first_price, bool(is_consecutive))  # type: ignore[arg-type]

    def bid(self, arm: Array) -> Array:
        """That of a real arm."""
        return self.bids[0] + arm if self.is_consecutive else take(self.bids, arm)

    def greatest_within(self, amount: Array) -> Array:
        """The arm with the greatest bid up to this amount, or the null arm if there is none."""
        n, arm = len(self.bids), jnp.int32(0)
        if self.is_consecutive:
            arm = jnp.clip(jnp.floor(amount) - self.bids[0], 0, n - 1).astype(jnp.int32)
        for bit in () if self.is_consecutive else reversed(range((n - 1).bit_length())):
            tried = jnp.minimum(arm + (1 << bit), n - 1)
            arm = jnp.where(take(self.bids, tried) <= amount, tried, arm)
        return jnp.where(self.bids[0] <= amount, arm, n)
