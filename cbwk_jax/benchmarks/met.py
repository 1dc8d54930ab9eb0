"""Benchmarks for a world that reacts, on the rounds that each run really met.

They are no counterfactuals, since the world would have reacted otherwise to other arms.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.benchmarks.kinds import BenchmarkSpec
from cbwk_jax.benchmarks.programs import Solution
from cbwk_jax.benchmarks.solving import check_size, solve
from cbwk_jax.core.arrays import n_bytes, take
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.periods import period_starts
from cbwk_jax.engine.job import Job, Rules
from cbwk_jax.engine.ledger import allowance
from cbwk_jax.engine.reacting import MetRound
from cbwk_jax.runners.cpu.stages import stacked
from cbwk_jax.types import Environment, Spec, component

_LOG_RANGE, _HALVINGS = 20.0, 22  # of the multiplier, around the ratio of the scales


@component
class _Replayed(Environment):
    """Plays the `rounds` `[T, ...]` of one run again, without reacting."""

    spec: Spec
    rounds: MetRound

    def context(self, instance: None, draws: Draws) -> Array:
        return draws.round.astype(jnp.int32)

    def features(self, instance: None, context: Array) -> Array:
        return jnp.zeros((self.spec.n_arms, 0))

    def mean(self, instance: None, context: Array, arm: Array) -> Array:
        return take(take(self.rounds.means, context).T, arm)

    def available_arms(self, instance: None, context: Array) -> Array:
        assert self.rounds.available is not None
        return take(self.rounds.available, context)


def _like_a_run(job: Job) -> MetRound:
    def first(env: Environment) -> MetRound:
        instance = env.instance(draws := Draws.for_trial(0, 0))
        return MetRound.of(env, instance, env.context(instance, draws))

    return stacked((job.horizon,), jax.eval_shape(first, job.env))


def bytes_per_run(job: Job) -> int:
    return n_bytes(_like_a_run(job))


def _replayed(job: Job, rounds: MetRound) -> Job:
    dropped: Any = dict.fromkeys(["arm_names", "arm_costs", "auction", "scaling"])
    spec = replace(job.env.spec, n_arms=rounds.means.shape[-1], n_features=0, **dropped)
    return replace(job, env=_Replayed(spec, rounds), n_trials=1)


def check_solvable(job: Job, rules: Rules) -> None:
    check_size(_replayed(job, _like_a_run(job)), BenchmarkSpec.of("hindsight", job, rules.stop))


def _hindsight(job: Job, stop: str, engine: str, rounds: MetRound, budgets: Array) -> Solution:
    one = replace(_replayed(job, rounds), budgets=budgets[None])
    found = solve(one, BenchmarkSpec.of("hindsight", job, stop), jax.local_devices()[:1], engine)
    return jax.tree.map(lambda x: x[0, 0], found)


def best_multiplier_value(env: Environment, rules: Rules, least: Array, budgets: Array) -> Array:
    """What bids of α × value win under first price, for the greatest α that the budget covers.

    `least` `[T, 2]` is the value and the least winning bid of each round, or 0 if none wins.
    """
    problem, auction, (values, needed) = rules.problem(env, budgets), env.spec.auction, least.T
    assert auction
    starts = period_starts(rules.horizon, rules.periods)
    periods = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    limits = jax.vmap(partial(allowance, problem))(jnp.asarray(starts[:-1]))[:, 0]

    def wins(exponent: Array) -> tuple[Array, Array]:
        multiplier = jnp.exp(exponent) * env.spec.scales[1] / env.spec.scales[0]
        arms = auction.greatest_within(multiplier * values)
        bids = auction.bid(jnp.minimum(arms, env.spec.n_arms - 1))
        return (arms < env.spec.n_arms) & (bids >= needed) & (values > 0), bids

    def halve(i: Array, low: Array) -> Array:
        has_won, bids = wins(tried := low + _LOG_RANGE * 0.5**i)
        spent = (has_won * bids).sum(keepdims=True)
        if rules.periods:
            spent = jax.ops.segment_sum(has_won * bids, periods, len(limits), True)
        spent = spent.cumsum() if rules.carry_over else spent
        return jnp.where((spent <= limits).all(), tried, low)

    start = jnp.asarray(-_LOG_RANGE, float)
    return (wins(lax.fori_loop(0, _HALVINGS, halve, start))[0] * values).sum()


_best_multipliers = jax.jit(jax.vmap(best_multiplier_value, (None, None, 0, 0)), static_argnums=1)


def solve_met(
    job: Job, rules: Rules, engine: str, rounds: MetRound
) -> tuple[Solution, dict[str, np.ndarray]]:
    """The optimum for each run of `rounds` `[variant, budget, trial, T, ...]`, and what to keep."""
    runs, spec = rounds.means.shape[:3], job.env.spec
    budgets = np.broadcast_to(job.budgets[:, None], (*runs, spec.n_resources))
    rounds, budgets = jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), (rounds, budgets))
    found = jax.vmap(partial(_hindsight, job, rules.stop, engine))(rounds, budgets)
    others = {"met_value": found.value}
    has_only_a_budget = not (spec.constraints or spec.restricts_arms)
    if spec.auction and spec.auction.is_first_price and has_only_a_budget:
        least = rounds.means[..., 0]
        others["multiplier_value"] = _best_multipliers(job.env, rules, least, budgets)
    return jax.tree.map(lambda x: np.array(x).reshape(runs + x.shape[1:]), (found, others))
