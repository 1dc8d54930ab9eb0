"""`best_mix`: the baseline that knows each arm's means and ignores the context.

A mix gives each action a share of the rounds. In a steady world one linear program finds the best.
In a changing world, candidates are compared on the `RunningTotals` of reward and cost.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import first_largest, take
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.protocols.environment import is_steady
from cbwk_jax.lp import allocations
from cbwk_jax.lp.solver import next_to_nothing
from cbwk_jax.policies._fixed import Unchanging
from cbwk_jax.policies._selection import among, sample
from cbwk_jax.policies._shared.soft_constraints import gain_and_uses, row_scales
from cbwk_jax.types import (
    Decision,
    Demand,
    Environment,
    Observation,
    Policy,
    Problem,
    component,
    static,
)

_STEPS = 32  # intervals of the running totals, which also break at the end of each phase
_TIE = 1e-5  # the relative gap in reward within which the longest-lasting mix is preferred


def _allowed_rate(problem: Problem) -> Array:
    """b = B/T, or a tiny positive rate for a budget of 0."""
    return jnp.where(problem.limits > 0, problem.rate, next_to_nothing(problem.spec))


def _averaged(means: Array, weights: Array, null_arm: bool) -> Array:
    """Average means `[X, 1 + K, arms]` over contexts, by weights `[X, arms]`, to `[A, 1 + K]`."""
    return jnp.pad(jnp.einsum("xma,xa->am", means, weights), ((0, int(null_arm)), (0, 0)))


def _lone_arm_values(means: Array, rate: Array) -> Array:
    """r · min(1, b/c): what each arm earns a round if it is played until a budget is gone."""
    return means[:, 0] / jnp.maximum((means[:, 1:] / rate).max(axis=1), 1.0)


def _best_arm(means: Array, rate: Array) -> Array:
    """The mix that plays only the arm with the highest `_lone_arm_values`."""
    return (jnp.arange(len(means)) == first_largest(_lone_arm_values(means, rate))).astype(float)


def _best_shares(means: Array, rate: Array, null_arm: bool) -> Array:
    shares = allocations.best_mix(means, rate)
    if null_arm:
        shares = shares.at[-1].add(jnp.maximum(1 - shares.sum(), 0.0))
    # With no null arm, the rounds that go unplayed are the last ones.
    return jnp.where(shares.sum() > 0, shares / shares.sum(), _best_arm(means, rate))


def _within_constraints(problem: Problem, means: Array, one_arm: bool) -> Array:
    """The best shares that keep to the budgets and the constraints, or else come closest."""
    spec, rate = problem.spec, _allowed_rate(problem)
    assert spec.constraints
    if not one_arm:
        return allocations.constrained_mix(spec, means, rate)
    gains, uses = gain_and_uses(spec, means[:, 0], means[:, 1:].T)
    excess = uses - jnp.append(rate, spec.constraints.rates)[:, None]
    worst = (excess / jnp.append(spec.scales[1:], row_scales(spec))[:, None]).max(axis=0)
    closest = among(worst <= jnp.maximum(worst.min(), 0.0), gains)
    return (jnp.arange(len(means)) == first_largest(closest)).astype(float)


def _sums_by(piece: Demand, means: Array, rounds: np.ndarray) -> Array:
    if piece.weights is None:  # a context for each round, and maybe millions of them
        steps = rounds.searchsorted(np.arange(piece.start, piece.end), "right")
        return jax.ops.segment_sum(means, steps, len(rounds)).cumsum(axis=0)
    return jnp.tensordot(jax.vmap(piece.visits, (None, 0))(0, jnp.asarray(rounds)), means, 1)


@component
class RunningTotals:
    """Each action's expected cumulative reward and costs, `sums` `[S, A, 1 + K]`, at S `rounds`."""

    rounds: Array
    sums: Array

    @staticmethod
    def of(pieces: list[Demand], means: Array, null_arm: bool) -> RunningTotals:
        """`means` `[X, 1 + K, arms]` are those of all the pieces' contexts."""
        ends = [piece.end for piece in pieces]
        rounds = np.union1d(np.linspace(0, ends[-1], _STEPS + 1).round(), ends).astype(np.int32)
        each = jnp.split(means.mT, np.cumsum([piece.size for piece in pieces[:-1]], dtype=int))
        sums = sum(_sums_by(*x, rounds) for x in zip(pieces, each, strict=True))
        padding = (0, 0), (0, int(null_arm)), (0, 0)
        return RunningTotals(jnp.asarray(rounds, float), jnp.pad(sums, padding))

    def at(self, round: Array) -> Array:
        """The totals `[A, 1 + K]` at any round, by linear interpolation."""
        step = (self.rounds[1:-1] <= round).sum()
        start, end = take(self.rounds, step), take(self.rounds, step + 1)
        first, last = take(self.sums, step), take(self.sums, step + 1)
        return first + (last - first) * ((round - start) / (end - start))

    def until_the_stop(self, shares: Array, budgets: Array) -> tuple[Array, Array]:
        """What this mix earns before a budget or the horizon ends, and in how many rounds."""
        costs = jnp.einsum("a,sak->sk", shares, self.sums[..., 1:])
        is_over = costs[1:] > budgets * (1 + 1e-5)
        part = (budgets - costs[:-1]) / jnp.maximum(costs[1:] - costs[:-1], 1e-30)
        ends = self.rounds[:-1, None] + part.clip(0, 1) * jnp.diff(self.rounds)[:, None]
        end = jnp.where(is_over, ends, self.rounds[-1]).min()
        return shares @ self.at(end)[:, 0], end


def _best_until_the_stop(
    problem: Problem, totals: RunningTotals, one_arm: bool
) -> tuple[Array, Array]:
    """The shares that earn most in a changing world, and the round at which their budget is gone.

    The best mix may spend everything early, so the program is solved for many possible last rounds.
    """
    budgets, candidates = _allowed_rate(problem) * problem.horizon, jnp.eye(problem.spec.n_actions)
    if not one_arm:

        def lasting(each: tuple[Array, Array]) -> Array:
            return _best_shares(each[0] / each[1], budgets / each[1], problem.spec.null_arm)

        mixes = lax.map(lasting, (totals.sums[:0:-1], totals.rounds[:0:-1]))
        candidates = jnp.concatenate([mixes, candidates])
    rewards, ends = lax.map(lambda shares: totals.until_the_stop(shares, budgets), candidates)
    best = (rewards >= rewards.max() - _TIE * abs(rewards.max())).argmax()
    return take(candidates, best), take(ends, best)


def _kept_to_pace(shares: Array, costs: Array, rate: Array, left: Array, rounds: Array) -> Array:
    """Shift shares to or from the mix's cheapest action, so as to spend what is `left` evenly.

    `costs` are `[A, K]`. If even that action costs more than `rate`, the mix is unchanged.
    """
    burn = jnp.where(shares > 0, (costs / rate).max(axis=1), jnp.inf)
    is_cheapest = jnp.arange(len(shares)) == first_largest(-burn)
    least = is_cheapest @ costs
    spare = jnp.maximum(left - rounds * least, 0.0)
    others = shares * (~is_cheapest & (costs - least <= spare).all(axis=1))
    extra = rounds * (others @ (costs - least))
    room = jnp.where(extra > 0, spare / jnp.where(extra > 0, extra, 1.0), jnp.inf).min()
    others *= jnp.clip(room, 0.0, 1 / jnp.maximum(others.sum(), 1e-9))
    moved = others + is_cheapest * jnp.maximum(1 - others.sum(), 0.0)
    return jnp.where(burn.min() <= 1, moved, shares)


@component
class Mixture:
    """`ranks` order the substitutes for an unavailable arm.

    Only a changing world has `totals`, and the round `end` until which the budget should last.
    """

    shares: Array
    means: Array
    ranks: Array
    totals: RunningTotals | None = None
    end: Array | None = None


@component
class BestMix(Unchanging):
    env: Environment
    one_arm: bool = static()

    def check(self, problem: Problem) -> None:
        own, run = ((s.n_arms, s.null_arm, s.n_resources) for s in (self.env.spec, problem.spec))
        if own != run:
            raise ValueError(
                f"best_mix's env has (arms, null arm, resources) = {own}, and the run's has {run}"
            )
        self.env.check_horizon(problem.horizon)

    def _arm_means(self, problem: Problem, pieces: list[Demand]) -> tuple[Array, Array, Array]:
        """Each arm's means by context `[X, 1 + K, arms]`, their averages, and the arms' ranks.

        Where an arm is unavailable, it gets the means of the best-ranked available action.
        """
        means = jnp.concatenate([piece.means() for piece in pieces])
        shares = jnp.concatenate([piece.visits(0, problem.horizon) for piece in pieces])
        shares, null_arm = shares[:, None] / problem.horizon, problem.spec.null_arm
        available = jnp.concatenate([piece.available() for piece in pieces])
        weights = shares * available
        own = _averaged(means, weights / jnp.maximum(weights.sum(axis=0), 1e-30), null_arm)
        ranks = _lone_arm_values(own, _allowed_rate(problem))
        if not self.env.spec.restricts_arms:
            return means, own, ranks
        offered = jnp.pad(available, ((0, 0), (0, int(null_arm))), constant_values=True)
        substitute = among(offered, ranks).argmax(axis=1)[:, None] == jnp.arange(means.shape[2])
        instead = (means * (substitute & available)[:, None]).sum(axis=2, keepdims=True)
        played = jnp.where(available[:, None], means, instead)
        return played, _averaged(played, jnp.broadcast_to(shares, available.shape), null_arm), ranks

    def init(self, problem: Problem, draws: Draws) -> Mixture:
        pieces = self.env.demand_by_round(self.env.instance(draws), draws, 0, problem.horizon)
        (played, means, ranks), rate = self._arm_means(problem, pieces), _allowed_rate(problem)
        if problem.spec.constraints:
            return Mixture(_within_constraints(problem, means, self.one_arm), means, ranks)
        # Periods spread the budget over the horizon, and an agent's traffic keeps to no schedule.
        may_end_early = problem.stop != "never" and not problem.periods and problem.overtime is None
        if may_end_early and not is_steady(pieces):
            totals = RunningTotals.of(pieces, played, problem.spec.null_arm)
            shares, end = _best_until_the_stop(problem, totals, self.one_arm)
            return Mixture(shares, means, ranks, *(None, None) if self.one_arm else (totals, end))
        if self.one_arm:
            return Mixture(_best_arm(means, rate), means, ranks)
        return Mixture(_best_shares(means, rate, problem.spec.null_arm), means, ranks)

    def _paced(self, problem: Problem, state: Mixture, observation: Observation) -> Array:
        t, means, rate = observation.round, state.means, problem.rate
        rounds = jnp.maximum(problem.rounds_left(t), 1)
        if state.totals is not None and state.end is not None:
            end = jnp.maximum(state.end, t + 1)
            rounds, rate = end - t, problem.budgets / jnp.maximum(state.end, 1)
            means = (state.totals.at(end) - state.totals.at(t)) / rounds
        return _kept_to_pace(state.shares, means[:, 1:], rate, observation.remaining, rounds)

    def decide(
        self, problem: Problem, state: Mixture, observation: Observation, draws: Draws
    ) -> Decision:
        is_paced = not self.one_arm and not problem.spec.constraints
        shares = self._paced(problem, state, observation) if is_paced else state.shares
        if (available := observation.available) is not None:
            is_substitute = jnp.arange(len(shares)) == first_largest(among(available, state.ranks))
            shares = shares * available + is_substitute * (shares * ~available).sum()
        arm, probability = sample(shares, draws, available)
        mean = take(state.means, jnp.maximum(arm, 0))
        return Decision(arm, mean[0], mean[1:], probability)


@factory
def best_mix(env: Environment, *, one_arm: bool = False) -> Policy:
    """Draw arms from the best mix, knowing the means but ignoring the context.

    The mix is solved for each trial's instance and budget. A policy that does not beat it gains
    nothing from the context. When spending drifts from the even pace, the mix shifts to or from its
    cheapest arm, so that the budget lasts. In a changing world it is the mix that earns most before
    the budget is gone, which may be early. An unavailable arm is replaced by the available arm that
    would earn most if played alone.

    With constraints, the mix meets them in expectation, and so in about half of the trials.

    Args:
        env: The environment of the run. It needs a `support`.
        one_arm: Keep to the single arm that earns most before a budget or the horizon ends.
    """
    return BestMix(checks.kind("env", env, Environment, "envs.linear()"), bool(one_arm))
