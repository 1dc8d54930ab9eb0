"""Sweep formats up to 5 and agent formats up to 7, from before the learners' present defaults.

`ridge`'s default `beta` was 0.3, a table's range had no headroom, and some states were smaller.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cbwk_jax.oracles._bayes import Belief
from cbwk_jax.oracles._kaplan_meier import PriceCounts
from cbwk_jax.oracles._linear_models import Kalman
from cbwk_jax.oracles._ridge import RidgeState
from cbwk_jax.policies._auto.rule import AutoState
from cbwk_jax.storage.identity import are_equal
from cbwk_jax.types import Spec


def with_todays_beta(stored: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """The `stored` description, with the old default `beta` of 0.3 as None where `now` has None."""
    keys = (key for key in stored if key.endswith(".beta") and stored[key] == "0.3")
    return {**stored, **{key: "None" for key in keys if now.get(key) == "None"}}


def _lacks_headroom(stored: str, now: str) -> bool:
    if not (stored.startswith("[") and now.startswith("[")):  # many resources are kept as a hash
        return stored.partition(" ")[0] == now.partition(" ")[0]
    was, ranges = np.array(json.loads(stored)), np.array(json.loads(now))
    outwards = np.array([[0, 1]] + [[-1, 0]] * (len(ranges) - 1))
    return was.shape == ranges.shape and ((was == ranges) | (outwards * (ranges - was) > 0)).all()


def ranges_with_headroom(
    stored: Mapping[str, str], now: Mapping[str, str], spec: Spec
) -> dict[str, str]:
    """Today's entries for the `stored` ranges that differ only by their headroom."""
    if np.array_equal(spec.ranges, spec.usual_ranges):
        return {}
    keys = (key for key in stored if key.endswith("spec.ranges") and key in now)
    changed = (key for key in keys if not are_equal(stored[key], now[key]))
    return {key: now[key] for key in changed if _lacks_headroom(stored[key], now[key])}


def _has_changed(part: Any) -> bool:
    return isinstance(part, RidgeState | PriceCounts | Belief | AutoState)


def without_newer_parts(state: Any) -> Any:
    """The state as format 7 had it."""

    def former(part: Any) -> Any:
        if isinstance(part, AutoState):
            usual = None if part.constraints else part.usual
            return replace(part, learned=without_newer_parts(part.learned), usual=usual)
        if isinstance(part, RidgeState):
            return replace(part, residuals=None)
        return replace(part, unpriced=None) if isinstance(part, PriceCounts) else part

    return jax.tree.map(former, state, is_leaf=_has_changed)


def with_newer_parts(old: Any, first: Any) -> Any:
    """Upgrade a state to format 8. New fields start as in `first`; beliefs keep their variance."""

    def upgraded(new: Any, old: Any) -> Any:
        if isinstance(old, AutoState):
            usual = old.fallback if old.constraints else old.usual
            return replace(old, learned=with_newer_parts(old.learned, new.learned), usual=usual)
        if isinstance(old, RidgeState):
            return replace(old, residuals=new.residuals)
        if isinstance(old, PriceCounts):
            return replace(old, unpriced=new.unpriced)
        if isinstance(old, Belief) and not old.noise.has_scales:
            root = old.fits.root.over(np.asarray(old.noise.widening)[:, :1, None])  # type: ignore[arg-type]
            return replace(old, fits=Kalman(old.fits.means, root))
        return old

    return jax.tree.map(upgraded, first, old, is_leaf=_has_changed)
