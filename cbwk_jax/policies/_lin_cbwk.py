"""LinCBwK (Agrawal and Devanur 2016): optimistic estimates, with prices from Hedge."""

from __future__ import annotations

from cbwk_jax.core.description import factory
from cbwk_jax.policies._shared.composed import composed
from cbwk_jax.policies._shared.hedge import checked_hedge
from cbwk_jax.types import Oracle, Policy


@factory
def lin_cbwk(
    oracle: Oracle,
    *,
    step: float | None = None,
    z: float | None = None,
    cost_oracle: Oracle | None = None,
    units: str = "ranges",
) -> Policy:
    """Agrawal and Devanur 2016: play argmax r̂ − λ·č, with prices λ = Z·w from Hedge.

    Hedge's update is w ← w·exp(step (cost − b)). The arguments are as in `square_cbwk`.
    """
    pacing = checked_hedge(step, z, use_bounds=True, units=units)
    return composed(oracle, pacing, cost_oracle=cost_oracle, units=units)
