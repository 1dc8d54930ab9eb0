"""Separating a few outlying rows from the bulk of a table, so that they do not set its scale."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from cbwk_jax.core.checks import traced

_MOST_OUTLIERS = 0.05  # as a share of the rows
_FEATURE_GAP = 3.0  # an outlier is at least so many times as far out as the bulk's edge
_LEAST_OUTCOME_GAP = 1.05


def _far_feature(edge: Any, quartile: Any) -> Any:
    return _FEATURE_GAP * edge


def _far_outcome(edge: Any, quartile: Any) -> Any:
    """The bulk's edge plus the width of its top quarter. Prices depend on it, so it is strict."""
    return (2 * edge - quartile).clip(_LEAST_OUTCOME_GAP * edge)


def fence(distances: Any, weights: Any = None, far: Callable[..., Any] = _far_feature) -> Any:
    """For each column of `[rows, n]`, the distance past which a row is an outlier.

    Outliers must be separated from the bulk by a gap, so a long tail has none. Rows at distance 0
    are ignored, since otherwise every rare event would be an outlier.
    """
    xp = jnp if traced(distances, weights) else np
    order = distances.argsort(axis=0)
    ranked = xp.take_along_axis(distances, order, axis=0)
    running = ((ranked > 0) * (1.0 if weights is None else xp.asarray(weights)[order])).cumsum(0)
    quartile = xp.where(running >= 0.75 * running[-1], ranked, np.inf).min(axis=0)
    with np.errstate(over="ignore"):
        fences = far(ranked, quartile)
    is_edge = (running >= (1 - _MOST_OUTLIERS) * running[-1]) & (ranked > 0)
    is_edge &= xp.concatenate([ranked[1:], xp.full_like(ranked[:1], np.inf)]) > fences
    return xp.where(is_edge, fences, np.inf).min(axis=0)


def is_in_bulk(values: np.ndarray) -> np.ndarray:
    """Whether each cell of `[rows, n]` is within its column's fence around the median."""
    distances = abs(values - np.median(values, axis=0))
    return distances <= fence(distances)


def bulk_shares(means: Any, weights: Any = None) -> Any:
    """`Spec.bulk` for means `[X, A, M]`, relative to the tightest ranges that hold them and 0."""
    xp = jnp if traced(means, weights) else np
    bulk = xp.where(abs(means) <= fence(abs(means).max(axis=1), weights, _far_outcome), means, 0)

    def ends(x: Any) -> Any:
        return xp.stack([x.min((0, 1), initial=0), x.max((0, 1), initial=0)], axis=1)

    return _shares(ends(bulk), ends(means))


def _shares(usual: Any, ranges: Any) -> Any:
    xp = jnp if traced(usual, ranges) or isinstance(ranges, jnp.ndarray) else np
    return xp.where(ranges == 0, 1, usual / xp.where(ranges == 0, 1, ranges))


def with_ranges(spec: Any, ranges: Any, usual: Any) -> Any:
    """A `Spec` or a `Task` with these `ranges` and `usual_ranges`."""
    return replace(spec, ranges=ranges, bulk=_shares(usual, ranges))
