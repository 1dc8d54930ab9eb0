"""Policies: a pacing rule and a selection rule over oracles."""

from cbwk_jax.policies._auto import auto
from cbwk_jax.policies._bidding import linear_bid, paced_bid
from cbwk_jax.policies._fixed import best_mix, fixed
from cbwk_jax.policies._named import (
    aupd,
    greedy,
    lagrange_cbwlc,
    lin_cbwk,
    mirror_descent,
    pgd,
    pgd_adaptive,
    pid,
    square_cbwk,
    thompson,
    uniform,
)
from cbwk_jax.policies._own_parts import compose
from cbwk_jax.policies._paced import paced
from cbwk_jax.policies._pacing import Pacing
from cbwk_jax.policies._resolving import resolving
from cbwk_jax.policies._selection import Selection
from cbwk_jax.policies._units import in_unit_ranges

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
