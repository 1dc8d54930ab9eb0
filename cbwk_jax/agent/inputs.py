"""Checks of the arguments of `act` and `learn`. The common types take a fast path."""

from __future__ import annotations

import math
import reprlib
from decimal import Decimal
from typing import Any

import numpy as np

from cbwk_jax.agent.config import LARGEST, AgentConfig, by_arm
from cbwk_jax.core import checks
from cbwk_jax.core.labels import by_name, by_resource, is_labelled
from cbwk_jax.storage.events import Id

_NUMBERS = float, int, np.floating, Decimal
_LONGEST_ID = 200  # characters
_LARGEST_SQUARE = LARGEST**2


def _names_arms(given: Any, config: AgentConfig) -> bool:
    return any(str(key) in config.actions for key in given.keys())  # noqa: SIM118


def _as_array(config: AgentConfig, features: Any) -> np.ndarray:
    spec, is_frame = config.spec, getattr(features, "ndim", 0) == 2 and hasattr(features, "iloc")
    if features is None and config.features_shape == (1,):
        return np.ones(1)
    of_retired = spec, config.retired, np.zeros(spec.n_features)
    if is_frame:  # its rows are the arms
        if _names_arms(features.T, config):
            features = by_arm("the rows of features", features.T, *of_retired)
    elif hasattr(features, "keys") and config.encoder:
        features = config.encoder(features)
    elif is_labelled(features) and not spec.shared_context and _names_arms(features, config):
        features = by_arm("features", features, *of_retired)
    elif isinstance(features, dict):
        raise ValueError("features are a row, so the agent needs encoder=")
    return checks.array("features", features)


def checked_features(config: AgentConfig, features: Any) -> np.ndarray:
    if type(features) is not np.ndarray or features.dtype.kind != "f":
        features = _as_array(config, features)
    if features.shape != config.features_shape:
        wanted, found = list(config.features_shape), list(features.shape)
        raise ValueError(f"features must have shape {wanted}, got {found}")
    if not float((flat := features.ravel()).dot(flat)) < _LARGEST_SQUARE:
        checks.array("features", features, at_least=-LARGEST, at_most=LARGEST)
    return features


def checked_mask(config: AgentConfig, available: Any) -> bytes:
    n = config.spec.n_arms
    mask = np.asarray(by_name("available", available, config.labels[:n], default=True))
    if mask.shape != (n,) or mask.dtype != bool:
        raise ValueError(f"available must be {n} booleans, got {reprlib.repr(available)}")
    found = mask.tobytes() + config.offered[n:]
    return bytes(map(min, found, config.offered)) if config.retired else found


def checked_own_id(id: Any) -> str:
    """A caller's id must be a str, so that it cannot collide with the agent's integer ids."""
    if not isinstance(id, str) or not 0 < len(id) <= _LONGEST_ID:
        raise ValueError(
            f"id must be a str of 1 to {_LONGEST_ID} characters, got {reprlib.repr(id)}"
        )
    return str(id)


def checked_id(id: Any) -> Id:
    if isinstance(id, int | np.integer) and not isinstance(id, bool):
        return int(id)
    if not isinstance(id, str):
        raise ValueError(f"no choice has the id {reprlib.repr(id)}")
    return str(id)


def _amount(name: str, value: Any) -> float:
    if type(value) is not float:
        if not isinstance(value, _NUMBERS):
            checks.number(name, value)
        value = float(value)
    if not abs(value) < LARGEST:
        rule = f"less than {LARGEST:g} in size" if math.isfinite(value) else "finite"
        raise ValueError(f"{name} must be {rule}, got {value:g}")
    return value


def checked_outcome(
    config: AgentConfig, reward: Any, cost: Any
) -> tuple[float | None, list[float] | None]:
    if reward is None and cost is None:
        raise ValueError("learn needs a reward, a cost or both")
    if cost is not None:
        k = len(config.budgets)
        if type(cost) is not list:
            if hasattr(cost, "keys"):
                cost = by_resource("cost", cost, config.spec.resource_names, k)
            cost = cost.tolist() if hasattr(cost, "tolist") else cost
            cost = cost if isinstance(cost, list | tuple) else [cost]
        if len(cost) != k:
            raise ValueError(f"cost must be {k} number(s), got {reprlib.repr(cost)}")
        given, cost = cost, []
        for value in given:
            is_plain = type(value) is float and -LARGEST < value < LARGEST
            cost.append(value if is_plain else _amount("cost", value))
    is_plain = reward is None or (type(reward) is float and -LARGEST < reward < LARGEST)
    return reward if is_plain else _amount("reward", reward), cost
