"""Worlds with a finite pool of contexts, and the table of means."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax import _checks
from cbwk_jax._arrays import take
from cbwk_jax._scaling import Scaling
from cbwk_jax.draws import Draws
from cbwk_jax.envs._noise import check_probabilities, read_noise
from cbwk_jax.types import Environment, Spec, State, component, static

_STOPPING_PAYS = (
    "no reward is positive, and a run earns 0 once its budget is gone, so the policy that runs out "
    "first will rank best. Add to every reward what an unanswered round should lose, so that they "
    'are positive; or compare under stop="never"'
)


@component
class Pool(Environment):
    """Contexts are rows of `pool`, which is `[X, A·d]`, or `[X, d]` if the arms share them.

    Rows are kept flat because a flat row is gathered with one copy. Outcomes are means plus
    Gaussian noise, or 0 and 1 for the targets that `bernoulli` marks.
    """

    spec: Spec
    pool: Array
    noise_scale: Array
    weights: Array | None
    cutoffs: Array | None
    bernoulli: tuple[bool, ...] | None = static(default=None, kw_only=True)

    def context(self, instance: State, draws: Draws) -> Array:
        if self.cutoffs is None:
            return draws.integers("context", len(self.pool))
        return jnp.searchsorted(self.cutoffs, draws.bits("context") >> 1, side="right")

    def features(self, instance: State, context: Array) -> Array:
        row, shape = take(self.pool, context), (self.spec.n_arms, self.spec.n_features)
        return jnp.broadcast_to(row, shape) if self.spec.shared_context else row.reshape(shape)

    def noise(self, draws: Draws) -> State:
        # A stream per target, since XLA vectorises single draws across trials.
        return [
            (draws.uniform if is_coin else draws.normal)(f"noise {target}")
            for target, is_coin in enumerate(self.bernoulli or [False] * len(self.noise_scale))
        ]

    def observe(self, mean: Array, arm: Array, noise: State) -> Array:
        drawn = jnp.stack(noise)
        seen = mean + self.noise_scale * drawn
        return jnp.where(jnp.array(self.bernoulli), drawn < mean, seen) if self.bernoulli else seen

    def row(self, context: Array) -> Array:
        return context

    def support(self, instance: State) -> tuple[Array, Array]:
        n = len(self.pool)
        weights = jnp.full(n, 1 / n) if self.weights is None else self.weights
        return jnp.arange(n, dtype=jnp.int32), weights


@component
class Table(Pool):
    """`outcomes` `[X·A, 1 + K]` holds the means."""

    outcomes: Array

    def mean(self, instance: State, context: Array, arm: Array) -> Array:
        return take(self.outcomes, context * self.spec.n_arms + arm)


def pool_fields(
    features: Any, ranges: Any, noise: Any, null_arm: bool, weights: Any = None, **spec: Any
) -> dict[str, Any]:
    """The fields of a `Pool`, from checked features `[X, A, d]` and ranges `[1 + K, 2]`.

    Where the arms share a context, A is 1 and `spec` gives their number.
    """
    n_contexts, n_rows, n_features = features.shape
    scale, bernoulli = read_noise(noise, len(ranges))
    law = (None, None) if weights is None else _context_law(weights, n_contexts)
    spec = {"n_arms": n_rows, "n_features": n_features, "null_arm": bool(null_arm)} | spec
    return {
        "spec": Spec(_checks.array("ranges", ranges), scaling=Scaling.of(features), **spec),
        "pool": jnp.array(features.reshape(n_contexts, n_rows * n_features)),
        "noise_scale": scale,
        "weights": law[0],
        "cutoffs": law[1],
        "bernoulli": bernoulli,
    }


def block_per_arm(features: np.ndarray, n_arms: int) -> np.ndarray:
    """`[X, A, A(1 + d)]`: 1 and the features, `[X, d]` or `[X, A, d]`, in each arm's own block.

    One linear model over these is a separate model for each arm. Norms are at most 1.
    """
    rows = np.pad(
        features if features.ndim == 3 else features[:, None],
        ((0, 0), (0, 0), (1, 0)),
        constant_values=1,
    )
    rows = (rows / np.linalg.norm(rows, axis=2).max()).astype(np.float32)
    blocks = np.eye(n_arms, dtype=np.float32)[..., None] * rows[:, :, None]
    return blocks.reshape(len(rows), n_arms, -1)


def in_blocks(env: Any) -> Any:
    """The same table of `block_per_arm`'s features, saying so to oracles that can use that."""
    a = env.spec.n_arms
    blocks = np.asarray(env.pool).reshape(len(env.pool), a, a, -1)[:, range(a), range(a)]
    return replace(env, spec=replace(env.spec, scaling=Scaling.of(blocks, in_blocks=True)))


def _context_law(weights: Any, n_contexts: int) -> tuple[Array, Array]:
    """Probabilities, and their running sum in 31 bits, which float32 would hold too coarsely."""
    weights = _checks.array("weights", weights, at_least=0)
    if weights.shape != (n_contexts,):
        raise ValueError(f"weights must have shape [{n_contexts}], got {list(weights.shape)}")
    if not _checks.traced(weights):
        weights = weights.astype(np.float64)
        if not weights.any():
            raise ValueError("weights must not all be 0")
    running = weights.cumsum()
    cutoffs = (running / running[-1] * 2.0**31).round().astype(np.uint32)
    return jnp.asarray(weights / running[-1], float), jnp.asarray(cutoffs)


def _ranges(name: str, given: Any, means_name: str, means: Any, bernoulli: Any) -> Any:
    """`[M, 2]` for means `[X, A, M]`: as given, or holding them, 0 and a Bernoulli target's 1."""
    xp = jnp if _checks.traced(given, means) else np
    least, greatest = means.min((0, 1)), means.max((0, 1))
    check_probabilities(means_name, least, greatest, bernoulli)
    if given is None:
        return xp.stack([xp.minimum(least, 0), xp.maximum(greatest, np.array(bernoulli))], axis=1)
    ranges = _checks.array(name, given)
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


def _names(name: str, given: Any, n: int) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = tuple(map(str, given))
    if len(names) != n or len(set(names)) != n:
        raise ValueError(f"{name} must be {n} different names, got {given!r}")
    return names


def _feature_rows(features: Any, rewards: Any) -> tuple[Any, bool]:
    """`[X, A, d]`, or `[X, 1, d]` and True if the arms share it. No features are a shared 1."""
    if features is None:
        features = np.ones((len(rewards) if rewards.ndim else 1, 1))
    features = _checks.array("features", features)
    if features.ndim not in (2, 3) or 0 in features.shape[:-1]:
        raise ValueError(
            "features must have shape [contexts, arms, features] or [contexts, features], "
            f"got {list(features.shape)}"
        )
    return (features[:, None], True) if features.ndim == 2 else (features, False)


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
) -> Environment:
    """A world given by its means, with a context drawn from the rows in each round.

    Args:
        features: `[X, A, d]`, for one model of all arms; or `[X, d]`, a context that the arms
            share, each with its own model; or None.
        rewards: `[X, A]`.
        costs: `[X, A, K]`. They may be negative.
        noise: The standard deviation of unclipped Gaussian noise on what is observed:
            one number, or `[1 + K]` for reward and then each resource. `"bernoulli"` in place
            of a number makes the outcome 0 or 1, as in `["bernoulli", 0.1]`.
        null_arm: Append a last arm, known to give exactly 0 reward and 0 cost.
        reward_range: `(low, high)`. By default, the least interval holding the means and 0,
            which for a Bernoulli target is (0, 1).
        cost_range: Likewise; one pair, or `[K, 2]`.
        weights: `[X]`, proportional to the contexts' probabilities. By default, uniform.
        arm_names: For results and plots.
        resource_names: Likewise.
    """
    rewards, costs = _checks.array("rewards", rewards), _checks.array("costs", costs)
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
    xp = jnp if _checks.traced(rewards, costs, reward_range, cost_range) else np
    n_targets = 1 + costs.shape[2]
    bernoulli = read_noise(noise, n_targets)[1] or (False,) * n_targets
    ranges = xp.concatenate(
        [
            _ranges("reward_range", reward_range, "rewards", rewards[..., None], bernoulli[:1]),
            _ranges("cost_range", cost_range, "costs", costs, bernoulli[1:]),
        ]
    )
    fields = pool_fields(
        features,
        ranges,
        noise,
        null_arm,
        weights,
        n_arms=a,
        shared_context=is_shared or None,
        arm_names=_names("arm_names", arm_names, a),
        resource_names=_names("resource_names", resource_names, costs.shape[2]),
    )
    if not null_arm and not _checks.traced(rewards) and rewards.min() < 0 >= rewards.max():
        warnings.warn(_STOPPING_PAYS, stacklevel=2)
    outcomes = xp.concatenate([rewards[..., None], costs], axis=2)
    return Table(**fields, outcomes=jnp.asarray(outcomes.reshape(x * a, -1)))
