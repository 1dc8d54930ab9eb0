"""Learners of reward and cost. Each gives a mean, a lower and an upper bound per arm."""

from cbwk_jax.oracles._arm_mean import arm_mean
from cbwk_jax.oracles._bayes import bayes
from cbwk_jax.oracles._boosted_trees import boosted_trees
from cbwk_jax.oracles._exact import exact
from cbwk_jax.oracles._forgetting import forgetting
from cbwk_jax.oracles._kaplan_meier import kaplan_meier
from cbwk_jax.oracles._logistic import logistic
from cbwk_jax.oracles._neural import neural
from cbwk_jax.oracles._regression_bounds import (
    FunctionClass,
    finite_class,
    linear_class,
    regression_bounds,
)
from cbwk_jax.oracles._ridge import ridge, self_normalised

__all__ = [
    "FunctionClass",
    "arm_mean",
    "bayes",
    "boosted_trees",
    "exact",
    "finite_class",
    "forgetting",
    "linear_class",
    "kaplan_meier",
    "logistic",
    "neural",
    "regression_bounds",
    "ridge",
    "self_normalised",
]
