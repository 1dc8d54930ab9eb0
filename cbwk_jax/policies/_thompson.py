"""Thompson sampling, with prices from dual descent."""

from __future__ import annotations

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.policies._mirror_descent import DualDescent
from cbwk_jax.policies._selection import BestAffordable
from cbwk_jax.policies._shared.composed import composed
from cbwk_jax.policies._shared.scales import checked_step
from cbwk_jax.types import Oracle, Policy


@factory
def thompson(
    oracle: Oracle,
    *,
    scale: float = 1.0,
    step: float | None = None,
    cost_oracle: Oracle | None = None,
    units: str = "ranges",
) -> Policy:
    """Play the best affordable arm for a posterior draw, then λ ← [λ + step (cost − b)]⁺.

    Each arm's reward and costs are drawn independently. The update uses the observed cost.

    Args:
        oracle: Preferably `oracles.bayes()`. Another's width is taken as one standard deviation.
        scale: Multiplies the standard deviation of the draws.
        step: By default 1/√T.
    """
    checks.number("scale", scale, at_least=0)
    pacing = DualDescent(checked_step(step), None, True, checks.is_scaled(units))
    selection = BestAffordable()
    return composed(
        oracle, pacing, selection=selection, cost_oracle=cost_oracle, units=units, sample=scale
    )
