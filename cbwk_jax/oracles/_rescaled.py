"""Rescaling features, so that an oracle does not depend on their units or on outliers."""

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
    """Coefficients that predict about 1. Without a scaling, features are assumed to sum to 1."""
    return _for_each_feature(task, "start")


def influence(task: Task, features: Array) -> Array | float:
    return 1.0 if task.scaling is None else task.scaling.influence(features)


def narrowing(task: Task, features: Array) -> Array | float:
    """A factor `[A]` on the widths. An outlier is learned from less, so it is explored less."""
    if task.scaling is None or task.scaling.has_outliers is None:
        return 1.0
    return jnp.where(task.scaling.has_outliers.any(), task.scaling.influence(features), 1.0)


@component
class Rescaled(OracleWrapper):
    """Shows the oracle features with a norm of at most 1, except for outliers.

    An outlier's sample gets a weight below 1, which multiplies its row of the regression.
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
