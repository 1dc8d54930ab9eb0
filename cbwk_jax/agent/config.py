"""What an agent is set up with, and the checks of what it is then told."""

from __future__ import annotations

import functools
import math
import reprlib
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np

from cbwk_jax.agent.accounts import UNITS
from cbwk_jax.agent.steps import as_live, features_shape
from cbwk_jax.core import checks
from cbwk_jax.core.labels import arm_labels
from cbwk_jax.data._encoder import Encoder
from cbwk_jax.engine.edits import notice_policy_edits
from cbwk_jax.engine.job import check_policy, checked_problem, one_budget
from cbwk_jax.types import Policy, Problem, Spec

_NUMBERS = float, int, np.floating, Decimal
LONGEST_WAIT = 10**6  # requests, and so open choices
# One value far past these would overflow the policy's sums, and spoil every later choice.
_LARGEST, _LARGEST_SQUARE, _MOST_RANGES = 1e15, 1e30, 1e6


@dataclass(frozen=True)
class AgentConfig:
    spec: Spec
    horizon: int
    budgets: list[float]
    seed: int
    periods: int
    carry_over: bool
    expire_after: int
    explore: float
    encoder: Encoder | None
    n_past: int = 0

    def problem(self) -> Problem:
        given = as_live(self.spec), self.horizon, [self.budgets], self.periods, self.carry_over
        stacked = checked_problem(*given)
        return replace(stacked, budgets=stacked.budgets[0])

    def checked_policy(self, policy: Any) -> Policy:
        check_policy("policy", policy, self.problem(), has_means=False)
        notice_policy_edits(policy, self.problem())
        return policy

    @functools.cached_property
    def share(self) -> list[int]:
        """One period's share of the budgets."""
        return [int(amount * UNITS) // self.periods for amount in self.budgets]

    @functools.cached_property
    def every_action(self) -> bytes:
        return bytes([1] * self.spec.n_actions)

    @functools.cached_property
    def _shape(self) -> tuple[int, ...]:
        return features_shape(self.spec)

    @functools.cached_property
    def _largest(self) -> list[float]:
        ranges = np.asarray(self.spec.ranges).tolist()
        return [max(-low, high) + _MOST_RANGES * (high - low or 1) for low, high in ranges]

    def checked_features(self, features: Any) -> np.ndarray:
        if type(features) is not np.ndarray or features.dtype.kind != "f":
            if features is None and self._shape == (1,):
                features = [1.0]
            elif hasattr(features, "keys") and self.encoder:
                features = self.encoder(features)
            elif isinstance(features, dict):
                raise ValueError("features are a row, so the agent needs encoder=")
            features = checks.array("features", features)
        if features.shape != self._shape:
            wanted, found = list(self._shape), list(features.shape)
            raise ValueError(f"features must have shape {wanted}, got {found}")
        if not (flat := features.ravel()).dot(flat) < _LARGEST_SQUARE:
            checks.array("features", features, at_least=-_LARGEST, at_most=_LARGEST)
        return features

    def checked_mask(self, available: Any) -> bytes:
        mask, n = np.asarray(available), self.spec.n_arms
        if mask.shape != (n,) or mask.dtype != bool:
            raise ValueError(f"available must be {n} booleans, got {reprlib.repr(available)}")
        return mask.tobytes() + self.every_action[n:]

    def _amount(self, name: str, value: Any, target: int) -> float:
        if type(value) is not float:
            if not isinstance(value, _NUMBERS):
                checks.number(name, value)
            value = float(value)
        if not abs(value) <= self._largest[target]:
            rule = "within a million times the spec's range" if math.isfinite(value) else "finite"
            raise ValueError(f"{name} must be {rule}, got {value:g}")
        return value

    def checked_outcome(self, reward: Any, cost: Any) -> tuple[float | None, list[float] | None]:
        if reward is None and cost is None:
            raise ValueError("learn needs a reward, a cost or both")
        if cost is not None:
            if type(cost) is not list:
                cost = cost.tolist() if hasattr(cost, "tolist") else cost
                cost = cost if isinstance(cost, list | tuple) else [cost]
            if len(cost) != (k := len(self.budgets)):
                raise ValueError(f"cost must be {k} number(s), got {reprlib.repr(cost)}")
            given, cost = cost, []
            for value in given:
                cost.append(self._amount("cost", value, 1 + len(cost)))
        return None if reward is None else self._amount("reward", reward, 0), cost


def checked_greatest(greatest: Any, spec: Spec) -> list[Any]:
    """For each resource, the list of the arms' greatest costs, or None."""
    a, k = spec.n_arms, spec.n_resources
    if greatest is None:
        return [None] * k
    if hasattr(greatest, "keys"):
        by_name, names = {str(x): cost for x, cost in greatest.items()}, arm_labels(spec)
        if not set(names) <= set(by_name):
            raise ValueError(f"greatest_cost must name the arms {names}, got {list(by_name)}")
        greatest = np.reshape([by_name[name] for name in names], (a, -1))
    shape = checks.array("greatest_cost", greatest, at_least=0).shape
    if shape not in ((), (k,), (a, k), *[(a,)] * (k == 1)):
        raise ValueError(
            f"greatest_cost must have shape [], [{k}] or [{a}, {k}], got {list(shape)}"
        )
    rows = np.asarray(greatest, float).reshape(-1, k if shape else 1)
    return np.broadcast_to(rows, (a, k)).T.tolist()


def checked_config(config: AgentConfig) -> AgentConfig:
    """From one that holds the caller's arguments as they were given."""
    spec = checks.kind("spec", config.spec, Spec, "env.spec")
    checks.number("explore", config.explore, at_least=0, at_most=1)
    if config.encoder is not None and not isinstance(config.encoder, Encoder):
        raise TypeError(
            f"encoder must be envs.encoder(env) or a log's, got {reprlib.repr(config.encoder)}"
        )
    config = replace(config, budgets=one_budget(config.budgets, spec))
    problem = config.problem()
    return replace(
        config,
        horizon=problem.horizon,
        seed=int(checks.word("seed", config.seed)),
        periods=problem.periods or 1,
        carry_over=bool(config.carry_over),
        expire_after=checks.count("expire_after", config.expire_after, at_most=LONGEST_WAIT),
        explore=float(config.explore),
    )
