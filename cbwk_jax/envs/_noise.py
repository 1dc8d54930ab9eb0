"""The `noise` argument of the tables."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax import Array

from cbwk_jax import _checks


def read_noise(noise: Any, n_targets: int) -> tuple[Array, tuple[bool, ...] | None]:
    """Each target's standard deviation, and whether it is Bernoulli; None if none is."""
    is_coin: Any = False
    if isinstance(noise, str):
        noise = [noise] * n_targets
    if isinstance(noise, list | tuple):
        for entry in (entry for entry in noise if isinstance(entry, str)):
            _checks.choice("noise that is not a number", entry, ["bernoulli"])
        is_coin = [isinstance(entry, str) for entry in noise]
        noise = [0.0 if isinstance(entry, str) else entry for entry in noise]
    scale = _checks.array("noise", noise, at_least=0)
    if scale.shape not in ((), (n_targets,)):
        raise ValueError(
            f"noise must be one number, or {n_targets} (reward, then each resource), "
            f"got shape {list(scale.shape)}"
        )
    bernoulli = tuple(is_coin) if np.any(is_coin) else None
    return scale.reshape(-1).repeat(n_targets // scale.size), bernoulli


def check_probabilities(name: str, least: Any, greatest: Any, bernoulli: Any) -> None:
    """The means of Bernoulli targets, which run from `least` to `greatest`, must be chances."""
    if _checks.traced(least, greatest):
        return
    for target in np.flatnonzero(np.array(bernoulli) & ((least < 0) | (greatest > 1 + 1e-6))):
        raise ValueError(
            f'{name} with noise="bernoulli" must be from 0 to 1, but run from '
            f"{least[target]:g} to {greatest[target]:g}"
        )
