"""`table`: an environment from arrays of means."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.core.labels import by_name, by_resource, by_row, is_labelled
from cbwk_jax.data.tables.ranges import (
    STOPPING_PAYS,
    checked_ranges,
    table_bulk,
    table_costs,
    with_headroom,
)
from cbwk_jax.envs._pool import Table, pool_fields
from cbwk_jax.envs._timetable import ORDERS, Timetable
from cbwk_jax.types import Environment


def _names(name: str, given: Any, n: int) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = tuple(map(str, given))
    if len(names) != n or len(set(names)) != n:
        raise ValueError(f"{name} must be {n} different names, got {given!r}")
    return names


def _feature_rows(features: Any, rewards: Any) -> tuple[Any, bool]:
    """Features `[X, A, d]` and False, or shared ones `[X, 1, d]` and True. None is a constant 1."""
    if features is None:
        features = np.ones((len(rewards) if rewards.ndim else 1, 1))
    features = checks.array("features", features)
    if features.ndim not in (2, 3) or 0 in features.shape[:-1]:
        raise ValueError(
            "features must have shape [contexts, arms, features] or [contexts, features], "
            f"got {list(features.shape)}"
        )
    return (features[:, None], True) if features.ndim == 2 else (features, False)


def _mask(available: Any) -> Any:
    mask = checks.array("available", available)
    if not checks.traced(mask):
        checks.refuse_entries("available", mask, (mask != 0) & (mask != 1), "True or False")
        if not mask.any():
            raise ValueError("available must allow some arm in some context")
    return mask != 0


def _columns_by_arm(rewards: Any, available: Any, arm_names: Any) -> list[Any]:
    """Data frames whose columns are the arms, put in the arms' order."""
    if arm_names is None and is_labelled(rewards):
        arm_names = rewards.keys()
    names = [] if arm_names is None else list(map(str, arm_names))

    def ordered(what: str, given: Any) -> Any:
        if is_labelled(given) and set(map(str, given.keys())) & set(names):
            return np.column_stack(by_name(what, given, names))
        return given

    return [ordered("rewards", rewards), ordered("available", available)]


def _filled_in(means: Any, mask: Any) -> Any:
    """Overwrite unavailable arms' means with an available arm's, so that they affect no range."""
    if mask is None:
        return means
    xp = jnp if checks.traced(means, mask) else np
    try:
        given = xp.asarray(means)
    except ValueError:  # `checks.array` names the cause
        return means
    if given.shape[:2] != mask.shape or given.dtype.kind not in "biuf":
        return means
    first = given.reshape(mask.size, *given.shape[2:])[mask.argmax()]
    return xp.where(mask.reshape(mask.shape + (1,) * first.ndim), given, first)


@factory
def table(
    features: Any,
    rewards: Any,
    costs: Any,
    *,
    noise: Any = 0.0,
    null_arm: bool = False,
    reward_range: Any = None,
    cost_range: Any = None,
    weights: Any = None,
    arm_names: Any = None,
    resource_names: Any = None,
    order: str = "random",
    available: Any = None,
) -> Environment:
    """An environment given by its means, with a context drawn from the rows in each round.

    Args:
        features: `[X, A, d]`, for one model of all arms; or `[X, d]`, a context that the arms
            share, each with its own model; or None.
        rewards: `[X, A]`.
        costs: `[X, A, K]`. They may be negative.
        noise: The standard deviation of unclipped Gaussian noise on what is observed:
            one number, or `[1 + K]` for reward and then each resource. `"bernoulli"` in place
            of a number makes the outcome 0 or 1, as in `["bernoulli", 0.1]`.
        null_arm: Append a last arm, known to give exactly 0 reward and 0 cost.
        reward_range: `(low, high)`. Policies take its length as the reward's scale. By default the
            scale is the length of the least interval that holds 0 and the means, without outliers.
            With noise or a single context, the default range is wider than that, so that it does
            not reveal the best mean. A Bernoulli target's range is (0, 1).
        cost_range: Likewise; one pair, or `[K, 2]`.
        weights: `[X]`, proportional to the contexts' probabilities, or `[T, X]` for demand that
            changes by round. By default, uniform.
        arm_names: For results and plots.
        resource_names: Likewise.
        order: `"given"` plays row t in round t, and `"shuffled"` plays the rows in each trial's own
            order, none twice. The horizon is then at most X.
        available: `[X, A]` booleans: the arms that each context allows. The others' means are not
            read, and may be NaN. The null arm is always allowed.
    """
    if checks.choice("order", order, ORDERS) != "random" and weights is not None:
        raise ValueError(f"weights cannot go with order={order!r}, which plays no row twice")
    arm_names = None if arm_names is None else list(arm_names)
    resource_names = None if resource_names is None else list(resource_names)
    rows = {"features": features, "rewards": rewards, "available": available}
    features, rewards, available = by_row(**rows)
    if np.ndim(weights) == 1:
        weights = by_row(**rows, weights=weights)[-1]
    rewards, available = _columns_by_arm(rewards, available, arm_names)
    if is_labelled(cost_range):
        names = None if resource_names is None else list(map(str, resource_names))
        cost_range = by_resource("cost_range", cost_range, names, np.shape(costs)[-1])
    mask = None if available is None else _mask(available)
    rewards, costs = _filled_in(rewards, mask), _filled_in(costs, mask)
    rewards, costs = checks.array("rewards", rewards), checks.array("costs", costs)
    features, is_shared = _feature_rows(features, rewards)
    x, a = features.shape[:2]
    if is_shared:
        if rewards.ndim != 2 or not rewards.size:
            raise ValueError(f"rewards must have shape [contexts, arms], got {list(rewards.shape)}")
        a = rewards.shape[1]
    if rewards.shape != (x, a):
        raise ValueError(
            f"rewards must have shape [{x}, {a}] to match features, got {list(rewards.shape)}"
        )
    if costs.ndim != 3 or costs.shape[:2] != (x, a) or not costs.size:
        raise ValueError(
            f"costs must have shape [{x}, {a}, resources] to match features, "
            f"got {list(costs.shape)}"
        )
    if mask is not None and mask.shape != (x, a):
        raise ValueError(f"available must have shape [{x}, {a}], got {list(mask.shape)}")
    ranges = checked_ranges(reward_range, cost_range, rewards, costs, noise)
    fields = pool_fields(
        features,
        ranges,
        noise,
        null_arm,
        weights,
        n_arms=a,
        shared_context=is_shared,
        restricts_arms=mask is not None,
        arm_names=_names("arm_names", arm_names, a),
        resource_names=_names("resource_names", resource_names, costs.shape[2]),
    )
    if not null_arm and not checks.traced(rewards) and rewards.min() < 0 >= rewards.max():
        warnings.warn(f'{STOPPING_PAYS}; or compare under stop="never"', stacklevel=2)
    xp = jnp if checks.traced(rewards, costs) else np
    outcomes = xp.concatenate([rewards[..., None], costs], axis=2)
    given = reward_range, cost_range
    spec = replace(fields["spec"], bulk=table_bulk(given, outcomes, noise, fields["weights"]))
    spec = with_headroom(spec, given, noise, x)
    arm_costs = table_costs(costs, mask, fields["weights"], noise, spec.ranges)
    fields["spec"] = replace(spec, arm_costs=arm_costs)
    fields["outcomes"] = jnp.asarray(outcomes.reshape(x * a, -1))
    is_by_round = weights is not None and fields["weights"].ndim == 2
    if order == "random" and mask is None and not is_by_round:
        return Table(**fields)
    return Timetable(**fields, order=order, mask=None if mask is None else jnp.asarray(mask))
