"""Sampling an environment's rounds, to measure its features' `Scaling`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core import checks
from cbwk_jax.core.draws import Draws
from cbwk_jax.types import Environment, EnvironmentWrapper, Scaling, component

_TRIALS, _ROUNDS = 32, 32
_MOST_NUMBERS = 2**22


@component
class Amended(EnvironmentWrapper):
    """An environment to whose spec a run has added a measured `scaling`, or its constraints."""


@partial(jax.jit, static_argnums=1)
def _sample(env: Environment, horizon: int) -> Array:
    """Features `[X, A, d]` from all over the horizon, the same for every seed and batch."""
    shape = env.spec.n_arms, env.spec.n_features
    n = int(np.clip(_MOST_NUMBERS // (_TRIALS * np.prod(shape)), 1, _ROUNDS))

    def in_trial(trial: Array, rounds: Array) -> Array:
        draws = Draws.for_trial(0, trial)
        instance = env.instance(draws)

        def in_round(t: Array) -> Array:
            features = env.features(instance, env.context(instance, draws.at(t)))
            checks.shapes("features", features, shape)
            return jnp.nan_to_num(jnp.asarray(features, float), posinf=0, neginf=0)

        return lax.map(in_round, rounds)

    rounds = np.linspace(0, horizon - 1, n * _TRIALS).astype(np.uint32).reshape(_TRIALS, n)
    trials = np.arange(_TRIALS, dtype=np.uint32)
    return lax.map(lambda each: in_trial(*each), (trials, rounds)).reshape(-1, *shape)


def measured(env: Environment, horizon: int) -> Environment:
    spec = env.spec
    if not spec.n_features or (spec.scaling and spec.scaling.width(spec.n_arms) == spec.n_features):
        return env
    return Amended(replace(spec, scaling=Scaling.of(_sample(env, horizon))), env)
