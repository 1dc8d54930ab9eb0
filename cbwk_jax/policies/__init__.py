"""Policies. Most combine oracles, a pacing rule that sets prices, and a selection rule.

`oracle`, `cost_oracle` and `units` mean the same in all published policies, as `aupd` describes.
"""

from cbwk_jax.policies._aupd import aupd
from cbwk_jax.policies._auto.rule import auto
from cbwk_jax.policies._best_mix import best_mix
from cbwk_jax.policies._bidding import linear_bid, paced_bid
from cbwk_jax.policies._compose import compose
from cbwk_jax.policies._fixed import fixed
from cbwk_jax.policies._greedy import greedy, uniform
from cbwk_jax.policies._in_unit_ranges import in_unit_ranges
from cbwk_jax.policies._lagrange_cbwlc import lagrange_cbwlc
from cbwk_jax.policies._lin_cbwk import lin_cbwk
from cbwk_jax.policies._log_linear import log_linear
from cbwk_jax.policies._mirror_descent import mirror_descent
from cbwk_jax.policies._paced import paced
from cbwk_jax.policies._pacing import Pacing
from cbwk_jax.policies._pgd import pgd, pgd_adaptive
from cbwk_jax.policies._pid import pid
from cbwk_jax.policies._resolving.on_contexts import resolving
from cbwk_jax.policies._selection import Selection
from cbwk_jax.policies._square_cbwk import square_cbwk
from cbwk_jax.policies._thompson import thompson

__all__ = [
    "Pacing",
    "Selection",
    "aupd",
    "auto",
    "best_mix",
    "compose",
    "fixed",
    "greedy",
    "in_unit_ranges",
    "lagrange_cbwlc",
    "lin_cbwk",
    "linear_bid",
    "log_linear",
    "mirror_descent",
    "paced",
    "paced_bid",
    "pgd",
    "pgd_adaptive",
    "pid",
    "resolving",
    "square_cbwk",
    "thompson",
    "uniform",
]
