"""A market: repeated auctions in which the other bids come from learners with budgets.

The rivals are the environment's state. They bid in `context`, so the policy meets a price as in
`envs.auctions`. In `react` the auction is cleared, and they learn its outcome.
"""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import Sum, select, take
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.periods import period_of, released
from cbwk_jax.engine.round import TrialState
from cbwk_jax.envs._auctions import (
    RULES,
    bidders_spec,
    bidders_units,
    checked_bids,
    drawn_row,
    on_the_bids,
)
from cbwk_jax.envs._rivals import Bidder, Rival, Seat
from cbwk_jax.envs._timetable import ORDERS, check_rows_last
from cbwk_jax.types import Auction, Decision, Environment, Problem, Spec, component, static

MOST_RIVALS = 1000


@component
class MarketState:
    """The rivals' `trials`, stacked for each group of seats, and the market's own totals.

    Attributes:
        seeds: Each rival's seed, so that no two bidders share their draws.
        arms: The rivals' last bids, as arms, with −1 for none.
        first: What the policy has won in this period, and paid in all, as `[2]`.
        welfare: The liquid welfare of earlier periods. It is NaN once a rival's trial is flagged.
    """

    trials: tuple[TrialState, ...]
    seeds: Array
    arms: Array
    first: Sum
    welfare: Array


@component
class SealedBids:
    """An impression, and the rivals' bids on it, of which the policy sees only its own value.

    Attributes:
        arms: The rivals' bids, as arms. It is −1 for no bid, and for one below the reserve.
        leads: Marks the rival that wins unless the policy does.
        least: The least arm with which the policy wins, or `n_arms` if none does.
    """

    row: Array
    values: Array
    decisions: tuple[Decision, ...]
    arms: Array
    leads: Array
    least: Array


def break_ties(is_top: Array, uniform: Array) -> tuple[Array, Array]:
    """Mark one of the k top rivals at random. One more bidder would win, with chance 1/(k + 1)."""
    places = jnp.cumsum(is_top, dtype=jnp.int32)
    k = places[-1]
    drawn = uniform * (k + 1)
    chosen = jnp.minimum(((drawn - jnp.floor(drawn)) * k).astype(jnp.int32), k - 1)
    return is_top & (places == chosen + 1), drawn < 1


def liquid_welfare(values: Array, budgets: Array) -> Array:
    """Σ min(B, the value won), over the bidders (Dobzinski and Paes Leme 2014)."""
    return jnp.minimum(values, budgets).sum()


@component
class Market(Environment):
    """`groups` holds the seats, with alike neighbours stacked. A run fills in the `problem`."""

    spec: Spec
    values: Array
    groups: tuple[Seat, ...]
    reserve: Array
    lowest_arm: Array
    problem: Problem
    order: str = static()

    @property
    def _auction(self) -> Auction:
        assert self.spec.auction
        return self.spec.auction

    def _each(self, method: Callable[..., Any], *given: Any) -> tuple[Any, ...]:
        """`method(rival, ...)` for every rival, by group. Each argument is a tuple by group."""

        def one(seat: Seat, *own: Any) -> Any:
            return method(seat.in_run(self.spec, self.problem), *own)

        return tuple(jax.vmap(one)(*each) for each in zip(self.groups, *given, strict=True))

    def _by_group(self, values: Array) -> list[Array]:
        ends = np.cumsum([0, *(len(group.budgets) for group in self.groups)])
        return [values[start:end] for start, end in itertools.pairwise(ends)]

    def _price(self, arm: Array) -> Array:
        """What a win costs under second price, if this is the highest other bid."""
        return jnp.where(arm < 0, self.reserve, self._auction.bid(jnp.maximum(arm, 0)))

    def _outcome(self, value: Array, arm: Array, other: Array) -> Array:
        return jnp.stack([value, self._price(arm if self._auction.is_first_price else other)])

    def _shown(self, least: Array, other: Array) -> Array:
        """(1, the price) for a winner. Under first price, that is the least bid that would win."""
        return jnp.stack([jnp.ones(()), self._outcome(jnp.ones(()), least, other)[1]])

    def check_horizon(self, horizon: int) -> None:
        check_rows_last(self.order, len(self.values), horizon)
        run, first = replace(self.problem, horizon=horizon), 0
        for group in self.groups:
            seat = jax.tree.map(lambda x: x[0], group)
            seat.in_run(self.spec, run).check(f"rivals[{first}]")
            first += len(group.budgets)

    def instance(self, draws: Draws) -> MarketState:
        def begin(rival: Rival, seed: Array) -> TrialState:
            return rival.begin(replace(draws, seed=seed))

        seeds = draws.bits("rivals", (self.values.shape[1] - 1,))
        trials, none = self._each(begin, self._by_group(seeds)), jnp.full(len(seeds), -1, jnp.int32)
        return MarketState(trials, seeds, none, Sum(jnp.zeros(2), jnp.zeros(2)), jnp.zeros(()))

    def context(self, instance: MarketState, draws: Draws) -> SealedBids:
        def bid(rival: Rival, trial: TrialState, seed: Array, value: Array) -> Any:
            return rival.bid(trial, replace(draws, seed=seed), row, value)

        row = drawn_row(self.order, len(self.values), draws)
        values = take(self.values, row)
        given = instance.trials, *map(self._by_group, (instance.seeds, values[1:]))
        decisions, by_group = zip(*self._each(bid, *given), strict=True)
        arms = jnp.concatenate(by_group)
        arms = jnp.where(arms >= self.lowest_arm, arms, -1)
        top = arms.max()
        leads, wins_a_tie = break_ties((arms == top) & (top >= 0), draws.uniform("ties"))
        least = jnp.maximum(top + ~wins_a_tie, self.lowest_arm)
        return SealedBids(row, values, decisions, arms, leads, least)

    def features(self, instance: MarketState, context: SealedBids) -> Array:
        return jnp.full((self.spec.n_arms, 1), context.values[0])

    def mean(self, instance: MarketState, context: SealedBids, arm: Array) -> Array:
        won = self._outcome(context.values[0], arm, context.arms.max())
        return jnp.where(arm >= context.least, won, 0.0)

    def reveal(self, instance: MarketState, context: SealedBids, arm: Array, noise: None) -> Array:
        return jnp.where(arm >= context.least, self._shown(context.least, context.arms.max()), 0.0)

    def extreme_arms(self, instance: MarketState, context: SealedBids) -> Array:
        """The least bid that wins, and the greatest."""
        last = self.spec.n_arms - 1
        return jnp.stack([jnp.minimum(context.least, last), last])

    def row(self, context: SealedBids) -> Array:
        return context.row

    def react(
        self, instance: MarketState, context: SealedBids, arm: Array, draws: Draws
    ) -> MarketState:
        own = jnp.where((arm >= self.lowest_arm) & (arm < self.spec.n_arms), arm, -1)
        top, has_won = context.arms.max(), own >= context.least
        others = jnp.append(jnp.where(context.leads, -1, context.arms), own)
        second = others.max()
        _, wins_a_tie = break_ties(others == second, draws.uniform("second ties"))
        least = jnp.clip(second + ~wins_a_tie, self.lowest_arm, top)

        def settle(
            rival: Rival,
            trial: TrialState,
            decision: Decision,
            seed: Array,
            value: Array,
            wins: Any,
        ) -> TrialState:
            if_won = self._outcome(value, top, second), self._shown(least, second)
            told = (jnp.where(wins, x, 0.0) for x in if_won)
            return rival.settle(
                trial, replace(draws, seed=seed), context.row, value, decision, *told
            )

        each = map(self._by_group, (instance.seeds, context.values[1:], context.leads & ~has_won))
        trials = self._each(settle, instance.trials, context.decisions, *each)
        first, welfare = self._at_a_new_period(instance, draws.round.astype(jnp.int32))
        first += jnp.where(has_won, self._outcome(context.values[0], own, top), 0.0)
        are_finite = jnp.concatenate([trial.ledger.finite for trial in trials]).all()
        welfare = jnp.where(are_finite, welfare, jnp.nan)
        return MarketState(trials, instance.seeds, context.arms, first, welfare)

    def _welfare(self, instance: MarketState) -> Array:
        """The liquid welfare so far. Periods that do not carry over count separately."""
        run, budgets = (
            self.problem,
            [self.problem.limits[:1], *(x.budgets[:, 0] for x in self.groups)],
        )
        limits = self.spec.finite(jnp.concatenate(budgets))
        ledgers = [trial.ledger for trial in instance.trials]
        if run.periods and not run.carry_over:
            limits = released(limits, 1, run.periods)
            ledgers = [trial.period or trial.ledger for trial in instance.trials]
        rivals = (jax.vmap(attrgetter("reward"))(ledger) for ledger in ledgers)
        won = jnp.concatenate([instance.first.value[:1], *rivals])
        return instance.welfare + liquid_welfare(won, limits)

    def _at_a_new_period(self, instance: MarketState, t: Array) -> tuple[Sum, Array]:
        """`first` and `welfare`, with the last period closed if round t begins another."""
        run, now = self.problem, (instance.first, instance.welfare)
        if run.periods is None or run.carry_over:
            return now
        closed = jax.tree.map(lambda x: x.at[0].set(0), instance.first), self._welfare(instance)
        return select(t == period_of(t, run.horizon, run.periods)[1], closed, now)

    def recorded(self, instance: MarketState) -> dict[str, Array]:
        def joined(of: Callable[[TrialState], Array]) -> Array:
            return jnp.concatenate([jax.vmap(of)(trial) for trial in instance.trials])

        def violation(trial: TrialState) -> Array:
            own = trial.tally.violation if trial.tally else jnp.zeros(0)
            return jnp.pad(own, (0, most - len(own)))

        spent = joined(lambda x: x.ledger.spent(1)[0])
        most = max(x.tally.violation.shape[1] if x.tally else 0 for x in instance.trials)
        return ({"rival_violation": joined(violation)} if most else {}) | {
            "rival_reward": joined(lambda x: x.ledger.reward),
            "rival_spent": spent,
            "rival_prices": joined(lambda x: x.prices[0]),
            "rival_bid": jnp.where(instance.arms < 0, 0.0, self._price(instance.arms)),
            "revenue": instance.first.value[1] + spent.sum(),
            "liquid_welfare": self._welfare(instance),
        }


def _checked_values(given: Any, n_rivals: int) -> np.ndarray:
    if checks.traced(given):
        raise ValueError("values must be known numbers, so call market outside jit and vmap")
    values = checks.array("values", given, at_least=0)
    if values.ndim != 2 or values.shape[1] != 1 + n_rivals or not values.size:
        raise ValueError(
            f"values must have shape [impressions, {1 + n_rivals}], with a column for the policy "
            f"and then one for each of the {n_rivals} rival(s); got shape {list(values.shape)}"
        )
    return values


def _stacked(seats: list[Seat]) -> tuple[Seat, ...]:
    """Neighbours that differ only in their numbers share one `vmap`, so they compile once."""

    def form(seat: Seat) -> Any:
        leaves, structure = jax.tree.flatten(seat)
        return structure, [jnp.shape(x) for x in leaves]

    groups = (group for _, group in itertools.groupby(seats, form))
    return tuple(jax.tree.map(lambda *leaves: jnp.stack(leaves), *group) for group in groups)


@factory
def market(
    values: Any,
    rivals: Sequence[Bidder],
    *,
    bids: Any = range(301),
    rule: str = "second_price",
    reserve: float = 0,
    order: str = "random",
) -> Environment:
    """Auctions in which the policy bids against `rivals` that learn and have budgets of their own.

    Each bidder sees what it would in `envs.auctions`. The highest bid wins, with ties broken at
    random. A bid is lowered to what its bidder has left, so nobody overspends. All bidders have
    the run's horizon, periods and stopping rule.

    Args:
        values: `[impressions, bidders]`. Column 0 is the policy's, and the others are the rivals'.
        rivals: A `Bidder` for each, up to 1,000. Alike ones compile once if they are neighbours.
        bids: As in `envs.auctions`, like `rule`.
        reserve: No lower bid can win, and no winner pays less.
        order: `"random"` draws the rows. `"given"` or `"shuffled"` plays none twice.

    Examples:
        >>> import cbwk_jax as cb
        >>> rival = cb.Bidder(cb.policies.linear_bid(1), budget=100)
        >>> env = cb.envs.market([[5, 3], [2, 4]], [rival], order="given")
        >>> trials = cb.run_trials(env, cb.policies.linear_bid(1), 2, [100])
        >>> trials.spent.item(), trials.rivals.spent.item(), trials.revenue.item()
        (3.0, 2.0, 5.0)
    """
    is_first_price = checks.choice("rule", rule, RULES) == "first_price"
    order, bids = checks.choice("order", order, ORDERS), checked_bids(bids)
    if not isinstance(rivals, Sequence) or not rivals:
        raise TypeError(f"rivals must be a list of Bidders, got {reprlib.repr(rivals)}")
    values = _checked_values(values, checks.count("len(rivals)", len(rivals), at_most=MOST_RIVALS))
    least = on_the_bids(np.asarray(checks.number("reserve", reserve, at_least=0)), bids)
    if least > bids[-1]:
        raise ValueError(f"no bid can win: the greatest is {bids[-1]:g}, and the reserve {least:g}")
    auction = replace(Auction.of(bids, is_first_price), caps_bids=True)
    spec = bidders_spec(values[:, 0], auction, bids[-1])
    others = (replace(spec, **bidders_units(column, bids[-1])) for column in values.T[1:])
    seats = [
        Seat.of(f"rivals[{i}]", *pair) for i, pair in enumerate(zip(rivals, others, strict=True))
    ]
    lowest, stand_in = np.int32(bids.searchsorted(least)), Problem(spec, bids[-1:], 1000)
    return Market(spec, jnp.asarray(values), _stacked(seats), least, lowest, stand_in, order)  # type: ignore[arg-type]
