"""`compose`, which builds a policy from a user's own rules."""

from __future__ import annotations

from dataclasses import replace

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.policies._in_unit_ranges import ScaledPacing, ScaledSelection
from cbwk_jax.policies._pacing import Pacing
from cbwk_jax.policies._selection import Selection
from cbwk_jax.policies._shared.composed import composed
from cbwk_jax.types import Oracle, Policy


@factory
def compose(
    oracle: Oracle,
    pacing: Pacing,
    *,
    selection: Selection | None = None,
    cost_oracle: Oracle | None = None,
    warmup: int | None = None,
    sample: float | None = None,
    units: str = "raw",
) -> Policy:
    """Build a policy from parts: each round it scores arms by reward − prices · cost.

    Args:
        oracle: Models reward, and costs too unless `cost_oracle` is given.
        pacing: Sets the prices.
        selection: Turns scores into an arm. By default the best score wins, and a tie goes to the
            first arm. An arm that would spend loses a tie with the null arm.
        cost_oracle: Models costs.
        warmup: Play this many rounds uniformly first, with the prices frozen.
        sample: Score a draw from the oracle's posterior in place of its means and bounds, with the
            standard deviation multiplied by this. A `Selection` can also call `estimate.sample`.
        units: With `"raw"` your `pacing` and `selection` see values as they are. With `"ranges"`
            they see each divided by its scale, like the built-in rules, which suits a rule written
            for values from 0 to 1. Prices and a queue of costs are still reported in your units.
    """
    policy = composed(
        oracle, pacing, selection=selection, cost_oracle=cost_oracle, warmup=warmup, sample=sample
    )
    if not checks.is_scaled(units):
        return policy
    chooser = policy.selection if selection is None else ScaledSelection(selection)
    return replace(policy, pacing=ScaledPacing(pacing), selection=chooser)
