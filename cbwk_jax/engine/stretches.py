"""The horizon in stretches, and what is checked and recorded as each ends.

A stretch ends at a point of the curve or at a refit.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.engine.results import Totals, curve_rounds
from cbwk_jax.engine.round import Progress
from cbwk_jax.types import Policy, Problem

# Larger leaves are histories of values that were checked as they came in.
_LARGEST_CHECKED_LEAF = 4096


class Schedule(NamedTuple):
    """The numbers of rounds after which a point is recorded, a refit is due, or either."""

    points: np.ndarray
    refits: tuple[int, ...]
    ends: np.ndarray


def schedule(policy: Policy, problem: Problem) -> Schedule:
    points = curve_rounds(problem.horizon)
    refits = tuple(sorted({int(t) for t in policy.refit_rounds(problem) if t < problem.horizon}))
    return Schedule(points, refits, np.union1d(points, refits).astype(np.int32))


def with_settled_types(first: Progress, later: Progress) -> Progress:
    """As in a scan, a plain number in the first state takes the type that a round gives it."""
    return jax.tree.map(
        lambda a, b: jnp.asarray(a, b.dtype) if jax.typeof(a).weak_type else a, first, later
    )


def flag_nan_state(progress: Progress, due: Array | bool = True) -> Progress:
    """Catch a NaN that a policy hides from the round's own checks, as `argmax` does."""
    sound = jnp.isfinite(progress.queue + progress.prices).all()
    for leaf in jax.tree.leaves(progress.state):
        if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.size <= _LARGEST_CHECKED_LEAF:
            sound &= ~jnp.isnan(leaf).any()
    ledger, sound = progress.ledger, sound | jnp.logical_not(due)
    finite = ledger.finite & (sound | ~ledger.live)
    return replace(progress, ledger=replace(ledger, finite=finite, live=ledger.live & sound))


def totals(progress: Progress) -> Totals:
    ledger = progress.ledger
    return Totals(
        ledger.reward, ledger.spent(len(progress.prices)), progress.prices, progress.queue
    )
