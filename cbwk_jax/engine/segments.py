"""The horizon in segments, and what is checked and recorded as each ends.

A segment ends at a point of the curve or at a refit.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.engine.results import Totals, curve_rounds
from cbwk_jax.engine.round import TrialState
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


def with_settled_types(first: TrialState, later: TrialState) -> TrialState:
    """As in a scan, a plain number in the first state takes the type that a round gives it."""
    return jax.tree.map(
        lambda a, b: jnp.asarray(a, b.dtype) if jax.typeof(a).weak_type else a, first, later
    )


def flag_nan_state(trial: TrialState, due: Array | bool = True) -> TrialState:
    """Catch a NaN that a policy hides from the round's own checks, as `argmax` does."""
    is_valid = jnp.isfinite(trial.queue + trial.prices).all()
    for leaf in jax.tree.leaves(trial.state):
        if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.size <= _LARGEST_CHECKED_LEAF:
            is_valid &= ~jnp.isnan(leaf).any()
    ledger, is_valid = trial.ledger, is_valid | jnp.logical_not(due)
    finite = ledger.finite & (is_valid | ~ledger.live)
    return replace(trial, ledger=replace(ledger, finite=finite, live=ledger.live & is_valid))


def totals(trial: TrialState) -> Totals:
    ledger = trial.ledger
    return Totals(ledger.reward, ledger.spent(len(trial.prices)), trial.prices, trial.queue)
