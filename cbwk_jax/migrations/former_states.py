"""A policy's state in agent formats 7 and 8, and how each becomes the next format's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cbwk_jax.oracles._bayes import Belief
from cbwk_jax.oracles._kaplan_meier import PriceCounts
from cbwk_jax.oracles._linear_models import Kalman
from cbwk_jax.oracles._ridge import RidgeState
from cbwk_jax.policies._auto.awaited import Awaited
from cbwk_jax.policies._auto.rule import AutoState


def _has_changed(part: Any) -> bool:
    return isinstance(part, RidgeState | PriceCounts | Belief | AutoState)


def as_format_7(state: Any) -> Any:
    """The state as format 7 had it."""

    def former(part: Any) -> Any:
        if isinstance(part, AutoState):
            usual = None if part.constraints else part.usual
            return replace(part, learned=as_format_7(part.learned), usual=usual)
        if isinstance(part, RidgeState):
            return replace(part, residuals=None)
        return replace(part, unpriced=None) if isinstance(part, PriceCounts) else part

    return jax.tree.map(former, state, is_leaf=_has_changed)


def from_format_7(old: Any, first: Any) -> Any:
    """Upgrade a state to format 8. New fields start as in `first`; beliefs keep their variance."""

    def upgraded(new: Any, old: Any) -> Any:
        if isinstance(old, AutoState):
            usual = old.fallback if old.constraints else old.usual
            return replace(old, learned=from_format_7(old.learned, new.learned), usual=usual)
        if isinstance(old, RidgeState):
            return replace(old, residuals=new.residuals)
        if isinstance(old, PriceCounts):
            return replace(old, unpriced=new.unpriced)
        if isinstance(old, Belief) and not old.noise.has_scales:
            root = old.fits.root.over(np.asarray(old.noise.widening)[:, :1, None])  # type: ignore[arg-type]
            return replace(old, fits=Kalman(old.fits.means, root))
        return old

    return jax.tree.map(upgraded, first, old, is_leaf=_has_changed)


def as_format_8(state: Any) -> Any:
    """The state as format 8 had it."""

    def former(part: Any) -> Any:
        if isinstance(part, AutoState):
            counts = np.zeros((1 + len(part.prices), len(part.plays)), part.plays.dtype)
            awaited: Any = part.awaited and (counts, part.awaited.guesses, part.awaited.settled)
            return replace(part, learned=as_format_8(part.learned), awaited=awaited)
        return replace(part, won=None) if isinstance(part, PriceCounts) else part  # type: ignore[arg-type]

    return jax.tree.map(former, state, is_leaf=_has_changed)


def from_format_8(old: Any, first: Any) -> Any:
    """Upgrade a state to format 9. Each reward that `auto` was not awaiting counts as received."""

    def upgraded(new: Any, old: Any) -> Any:
        if isinstance(old, AutoState):
            awaited: Any = old.awaited
            if awaited is not None:
                (rewards, costs, *_), guesses, settled = awaited
                awaited = Awaited(costs, guesses, settled, (old.plays - rewards).clip(0))
            return replace(old, learned=from_format_8(old.learned, new.learned), awaited=awaited)
        return replace(old, won=new.won) if isinstance(old, PriceCounts) else old

    return jax.tree.map(upgraded, first, old, is_leaf=_has_changed)
