"""What a table or a log gives its `Spec`: the noise, the outcomes' ranges and each arm's costs."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.outliers import bulk_shares, with_ranges
from cbwk_jax.core.protocols.specs import HEADROOM
from cbwk_jax.types import Spec, span

STOPPING_PAYS = (
    "no reward is positive, and a run earns 0 once its budget is gone, so the policy that runs out "
    "first will rank best. Add to every reward what an unanswered round should lose, so that they "
    "are positive"
)
_TABLE_COUNT = 1000  # a table's mean cost counts as this many observations
_NOISE_REACH = 4  # a noisy cost is taken to stay within this many standard deviations


def read_noise(noise: Any, n_targets: int) -> tuple[Array, tuple[bool, ...] | None]:
    """Each target's standard deviation, and which targets are Bernoulli (None if none is)."""
    is_coin: Any = False
    if isinstance(noise, str):
        noise = [noise] * n_targets
    if isinstance(noise, list | tuple):
        for entry in (entry for entry in noise if isinstance(entry, str)):
            checks.choice("noise that is not a number", entry, ["bernoulli"])
        is_coin = [isinstance(entry, str) for entry in noise]
        noise = [0.0 if isinstance(entry, str) else entry for entry in noise]
    scale = checks.array("noise", noise, at_least=0)
    if scale.shape not in ((), (n_targets,)):
        raise ValueError(
            f"noise must be one number, or {n_targets} (reward, then each resource), "
            f"got shape {list(scale.shape)}"
        )
    bernoulli = tuple(is_coin) if np.any(is_coin) else None
    return scale.reshape(-1).repeat(n_targets // scale.size), bernoulli


def check_probabilities(name: str, least: Any, greatest: Any, bernoulli: Any) -> None:
    """Raise unless each Bernoulli target's means, from `least` to `greatest`, lie in [0, 1]."""
    if checks.traced(least, greatest):
        return
    for target in np.flatnonzero(np.array(bernoulli) & ((least < 0) | (greatest > 1 + 1e-6))):
        raise ValueError(
            f'{name} with noise="bernoulli" must be from 0 to 1, but run from '
            f"{least[target]:g} to {greatest[target]:g}"
        )


def _ranges(name: str, given: Any, means_name: str, means: Any, bernoulli: Any) -> Any:
    """Ranges `[M, 2]` for means `[X, A, M]`. By default they span the means, 0 and Bernoulli 1s."""
    xp = jnp if checks.traced(given, means) else np
    least, greatest = means.min((0, 1)), means.max((0, 1))
    check_probabilities(means_name, least, greatest, bernoulli)
    if given is None:
        return xp.stack([xp.minimum(least, 0), xp.maximum(greatest, np.array(bernoulli))], axis=1)
    ranges = checks.array(name, given)
    if ranges.shape not in ((2,), (len(least), 2)):
        raise ValueError(f"{name} must be (low, high), or one such pair per resource, got {given}")
    ranges = xp.broadcast_to(ranges, (len(least), 2))
    if xp is np:
        slack = 1e-6 * abs(ranges).max(axis=1)
        if ((least < ranges[:, 0] - slack) | (greatest > ranges[:, 1] + slack)).any():
            raise ValueError(
                f"{name}={given} must hold all {means_name}, which run from "
                f"{least.squeeze()} to {greatest.squeeze()}"
            )
    return ranges


def checked_ranges(
    reward_range: Any, cost_range: Any, rewards: Any, costs: Any, noise: Any = 0.0
) -> Any:
    xp = jnp if checks.traced(rewards, costs, reward_range, cost_range) else np
    n_targets = 1 + costs.shape[2]
    bernoulli = read_noise(noise, n_targets)[1] or (False,) * n_targets
    first = _ranges("reward_range", reward_range, "rewards", rewards[..., None], bernoulli[:1])
    return xp.concatenate([first, _ranges("cost_range", cost_range, "costs", costs, bernoulli[1:])])


def _is_stated(given: tuple[Any, Any], noise: Any, n_targets: int) -> np.ndarray:
    """`[1 + K, 1]`: whether each range is given or Bernoulli, and so not taken from the means."""
    is_given = [given[0] is not None] + [given[1] is not None] * (n_targets - 1)
    return np.logical_or(is_given, read_noise(noise, n_targets)[1] or False)[:, None]


def with_headroom(spec: Spec, given: tuple[Any, Any], noise: Any, n_contexts: int) -> Spec:
    """Extend the ranges past the best reward and the greatest income, keeping the scales.

    Confidence bounds are clipped to the ranges, so a range that ended at the best mean would reveal
    it. A noiseless table of many contexts needs no headroom: it records single outcomes, whose
    greatest says little about any arm's mean.
    """
    n_targets = 1 + spec.n_resources
    deviation = read_noise(noise, n_targets)[0][:, None]
    xp = jnp if checks.traced(spec, deviation) else np
    room = xp.maximum(2 * deviation, HEADROOM * spec.scales[:, None])
    room = room * ((deviation > 0) | (n_contexts == 1)) * ~_is_stated(given, noise, n_targets)
    outwards = np.array([[0, 1]] + [[-1, 0]] * spec.n_resources, np.int8)
    ranges = spec.ranges + room * outwards * (spec.usual_ranges != 0)
    return with_ranges(spec, ranges, spec.usual_ranges)


def table_bulk(given: tuple[Any, Any], means: Any, noise: Any = 0.0, weights: Any = None) -> Any:
    """`Spec.bulk`. A range that was stated is not narrowed to leave out outliers."""
    is_whole = _is_stated(given, noise, means.shape[2])
    weights = weights if weights is None or weights.ndim == 1 else weights.mean(axis=0)
    return checks.array("bulk", is_whole + ~is_whole * bulk_shares(means, weights))


def _statistics(costs: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """The mean, variance and maximum for each resource, of one arm's costs `[n, K]`."""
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
    """`Spec.arm_costs` from a log's arms `[n]` and costs `[n, K]`."""
    found = [_statistics(costs, (arms == arm).astype(float)) for arm in range(n_arms)]
    mean, variance, greatest = np.swapaxes(found, 0, 1)
    counts = np.bincount(arms, minlength=n_arms)[:n_arms]
    return packed_costs(mean, variance, greatest, counts, ranges)


def table_costs(costs: Any, mask: Any, weights: Any, noise: Any, ranges: Any) -> Any:
    """`Spec.arm_costs` from means `[X, A, K]`. An arm whose means are 0 is free despite noise."""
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
