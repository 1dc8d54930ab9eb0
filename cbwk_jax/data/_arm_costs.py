"""What a table or a log knows of each arm's costs, as `Spec.arm_costs`."""

from __future__ import annotations

from typing import Any

import numpy as np

from cbwk_jax.core import checks
from cbwk_jax.data._ranges import read_noise
from cbwk_jax.types import span

_TABLE_COUNT = 1000  # the number of costs that a table's means stand for
_NOISE_REACH = 4  # standard deviations


def _statistics(costs: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Each resource's mean, variance and greatest, of one arm's costs `[n, K]`."""
    costs, weights = costs[weights > 0].astype(float), weights[weights > 0]
    if not len(costs):
        return [np.zeros(costs.shape[1])] * 3
    mean = np.average(costs, 0, weights)
    return [mean, np.average((costs - mean) ** 2, 0, weights), costs.max(axis=0)]


def packed_costs(mean: Any, variance: Any, greatest: Any, counts: Any, ranges: Any) -> Any:
    amounts = [x / span(np.asarray(ranges))[1:] for x in (mean, np.sqrt(variance), greatest)]
    each = np.dstack([*amounts, np.broadcast_to(counts[:, None], mean.shape)])
    return checks.array("arm_costs", each.swapaxes(0, 1).clip(-1e30, 1e30))


def logged_costs(arms: np.ndarray, costs: np.ndarray, n_arms: int, ranges: Any) -> Any:
    found = [_statistics(costs, (arms == arm).astype(float)) for arm in range(n_arms)]
    mean, variance, greatest = np.swapaxes(found, 0, 1)
    return packed_costs(
        mean, variance, greatest, np.bincount(arms, minlength=n_arms)[:n_arms], ranges
    )


def table_costs(costs: Any, mask: Any, weights: Any, noise: Any, ranges: Any) -> Any:
    """From means `[X, A, K]`. An arm whose means are all 0 stays free, whatever the noise."""
    if checks.traced(costs, mask, weights, noise, ranges):
        return None
    x, a, k = costs.shape
    weights = np.ones(x) if weights is None else np.reshape(weights, (-1, x)).mean(axis=0)
    weights = weights[:, None] * (np.ones(a) if mask is None else np.asarray(mask))
    found = [_statistics(np.asarray(costs[:, arm]), weights[:, arm]) for arm in range(a)]
    mean, variance, greatest = np.swapaxes(found, 0, 1)
    given, bernoulli = read_noise(noise, 1 + k)
    scale, is_coin = np.asarray(given[1:], float), np.array(bernoulli or [False] * (1 + k))[1:]
    is_paid = greatest > 0
    variance = np.where(is_coin, (mean * (1 - mean)).clip(0), variance + is_paid * scale**2)
    greatest = np.where(is_coin, is_paid, greatest + is_paid * _NOISE_REACH * scale)
    return packed_costs(mean, variance, greatest, _TABLE_COUNT * weights.any(axis=0), ranges)
