"""The policy that a call gave when its sweep or agent was stored, before defaults were scaled."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax

from cbwk_jax.core import checks
from cbwk_jax.oracles._arm_mean import WIDTH, ArmMean
from cbwk_jax.oracles._boosted_trees import BoostedTrees
from cbwk_jax.oracles._prior import WithPrior
from cbwk_jax.oracles._ridge import Ridge
from cbwk_jax.oracles._units import Rescaled
from cbwk_jax.policies._controllers import DualDescent
from cbwk_jax.policies._hedge import Hedge
from cbwk_jax.policies._queues import DoublingGradient, ProjectedGradient, VirtualQueue
from cbwk_jax.policies._selection import InverseGap

UPGRADE = 'units="raw" to its policies, and units="raw", prior=0 to its oracles'
_SCALED = VirtualQueue, ProjectedGradient, DoublingGradient, DualDescent, Hedge, InverseGap, Ridge
_CHANGED = *_SCALED, ArmMean, BoostedTrees, Rescaled, WithPrior


def _first_form(part: Any) -> Any:
    if isinstance(part, Rescaled) or (isinstance(part, WithPrior) and part.prior is None):
        return with_first_defaults(part.oracle)
    if isinstance(part, ArmMean) and part.width is None:
        return ArmMean(checks.number("width", WIDTH))
    if not isinstance(part, _CHANGED):
        return part
    flags = {"is_scaled", "is_optimistic", "takes_turns"} & vars(part).keys()
    return replace(part, **dict.fromkeys(flags))  # type: ignore[arg-type]


def with_first_defaults(parts: Any) -> Any:
    """Raw units and no optimistic prior, in a policy or an oracle."""
    return jax.tree.map(_first_form, parts, is_leaf=lambda part: isinstance(part, _CHANGED))
