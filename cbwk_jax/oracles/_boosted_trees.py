"""Boosted trees as an oracle, refitted on a geometric schedule."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import take
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.oracles._arm_mean import shrinking_width
from cbwk_jax.oracles._forest import Boosting, Forest, bin_numbers, quantile_edges
from cbwk_jax.oracles._history import History, Refitting, checked_schedule, map_rows
from cbwk_jax.oracles._prior import count_pull, is_textbook, with_prior
from cbwk_jax.types import Estimate, Observation, Oracle, Sample, Task, component, static


@component
class Trees:
    history: History
    forests: Forest
    fitted: Array
    pulls: Array


@component
class BoostedTrees(Refitting):
    name = "boosted_trees"

    boosting: Boosting
    bonus: Array
    n_bins: int = static()
    takes_turns: bool = static(default=False)

    def init(self, task: Task, draws: Draws) -> Trees:
        splits = (task.n_targets, self.boosting.n_trees, self.boosting.depth)
        leaves = jnp.zeros((*splits[:2], 2**self.boosting.depth))
        middles = task.usual_ranges.mean(axis=1)
        forests = Forest(middles, jnp.zeros(splits, jnp.int32), jnp.zeros(splits), leaves)
        history = History.empty(task, self.refit_rounds(task.horizon))
        return Trees(history, forests, jnp.bool_(False), jnp.zeros(task.n_arms, jnp.int32))

    def predict(self, task: Task, state: Trees, observation: Observation) -> Estimate:
        means = jax.vmap(Forest.predict, (0, None))(state.forests, observation.features)
        # Before the first fit, equal bounds would tie, and one arm would get every round.
        shrinking = shrinking_width(task.scales[:, None] / 2, state.pulls)
        unfitted = shrinking if self.takes_turns else jnp.inf
        width = jnp.where(state.fitted, shrinking_width(self.bonus, state.pulls), unfitted)
        return Estimate.around(means, width, task.ranges)

    def update(self, task: Task, state: Trees, sample: Sample) -> Trees:
        history = state.history.add(sample, self.refit_rounds(task.horizon))
        return replace(state, history=history, pulls=count_pull(state.pulls, sample))

    def refit(self, task: Task, state: Trees, rounds: Array) -> Trees:
        history = state.history
        used = history.weights > 0
        places = (jnp.arange(4 * self.n_bins) + 0.5) / (4 * self.n_bins)
        sampled = take(history.features, history.filled_rows(places))
        edges = quantile_edges(sampled, self.n_bins)
        bins = map_rows(partial(bin_numbers, edges), history.features.T, rounds)

        def fit(values: Array) -> Forest:
            return self.boosting.fit(bins, edges, values, used, rounds)

        return replace(state, forests=lax.map(fit, history.values.T), fitted=used.any())


@factory
def boosted_trees(
    *,
    n_trees: int = 30,
    depth: int = 4,
    learning_rate: float = 0.1,
    l2: float = 3.0,
    n_bins: int = 32,
    n_candidates: int = 32,
    bonus: float = 0.0,
    first_refit: int = 32,
    growth: float = 2.0,
    prior: Any = None,
    units: str = "ranges",
) -> Oracle:
    """Gradient-boosted oblivious trees, one forest per target, fitted inside the scan.

    Until the first fit, an arm played n times gets the middle of the range ± half of it over √n.
    With `prior=0` it gets the whole range.

    Args:
        n_trees: Per forest.
        depth: Of each tree, at most 10.
        learning_rate: Multiplies each tree.
        l2: Added to each leaf's count, which shrinks small leaves.
        n_bins: Quantile bins per feature, at most 256.
        n_candidates: Features that each tree considers: half that gained most when last tried, and
            half in rotation. With no more features than this, the search is exhaustive.
        bonus: Bounds are the prediction ± bonus/√n for an arm played n times.
        first_refit: The number of rounds before the first fit.
        growth: Refit from scratch whenever the rounds have grown by this factor.
        prior: As in `arm_mean`.
        units: Either value gives the same trees, which see only the order of each feature.
    """
    checks.is_scaled(units)
    boosting = Boosting(
        checks.number("learning_rate", learning_rate, above=0, at_most=1),
        checks.number("l2", l2, above=0),
        checks.count("n_trees", n_trees),
        checks.count("depth", depth, at_most=10),
        checks.count("n_candidates", n_candidates, at_least=2),
    )
    oracle = BoostedTrees(
        *checked_schedule(first_refit, growth),
        boosting,
        checks.number("bonus", bonus, at_least=0),
        checks.count("n_bins", n_bins, at_least=2, at_most=256),
        takes_turns=not is_textbook(prior),
    )
    return with_prior(oracle, prior)
