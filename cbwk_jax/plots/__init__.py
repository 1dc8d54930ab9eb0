"""Plots of a sweep's or a study's results, each on your own axes or on new ones.

Every plot returns its axes. `budget`, `resource`, `constraint`, `env` and `horizon` select from the
results, and may be left out where there is one; a budget may be rounded, by up to 2%. Bands are 95%
intervals of the mean.
"""

from cbwk_jax.plots._across import frontier, growth, heat_map
from cbwk_jax.plots._by_round import (
    arm_shares,
    prices,
    queues,
    regret,
    reward,
    spending,
    stopping,
    violation,
)
from cbwk_jax.plots._figures import save
from cbwk_jax.plots._markets import bidders
from cbwk_jax.plots._tuning import learning_curve

__all__ = [
    "arm_shares",
    "bidders",
    "frontier",
    "growth",
    "heat_map",
    "learning_curve",
    "prices",
    "queues",
    "regret",
    "reward",
    "save",
    "spending",
    "stopping",
    "violation",
]
