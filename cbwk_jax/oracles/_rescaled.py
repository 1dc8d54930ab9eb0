"""Features at a size that does not depend on their units."""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.types import (
    Estimate,
    Observation,
    Oracle,
    OracleWrapper,
    Sample,
    State,
    Task,
    component,
)


def _for_each_feature(task: Task, name: str) -> Array:
    values = getattr(task.scaling, name, None)
    return jnp.ones(task.n_features) if values is None else jnp.resize(values, (task.n_features,))


def feature_sizes(task: Task) -> Array:
    return _for_each_feature(task, "sizes")


def starting_coefficients(task: Task) -> Array:
    """With nothing known of the features, they are taken to sum to 1."""
    return _for_each_feature(task, "start")


def influence(task: Task, features: Array) -> Array | float:
    return 1.0 if task.scaling is None else task.scaling.influence(features)


def narrowing(task: Task, features: Array) -> Array | float:
    """The factor on each arm's width `[A]`: trying an outlier teaches little, so gains little."""
    if task.scaling is None or task.scaling.has_outliers is None:
        return 1.0
    return jnp.where(task.scaling.has_outliers.any(), task.scaling.influence(features), 1.0)


@component
class Rescaled(OracleWrapper):
    """An oracle that is shown features of norm 1 at most, but for outliers.

    Those come with a weight below 1, which multiplies their row of a regression.
    """

    def predict(self, task: Task, state: State, observation: Observation) -> Estimate:
        seen = replace(observation, features=observation.features / feature_sizes(task))
        own, share = self.oracle.predict(task, state, seen), narrowing(task, observation.features)
        return jax.tree.map(lambda values: share * values + (1 - share) * own.mean, own)

    def update(self, task: Task, state: State, sample: Sample) -> State:
        weight = sample.weight * influence(task, sample.features)
        sample = replace(sample, features=sample.features / feature_sizes(task), weight=weight)
        return self.oracle.update(task, state, sample)


def rescaled(oracle: Oracle, units: str) -> Oracle:
    return Rescaled(oracle) if checks.is_scaled(units) else oracle
