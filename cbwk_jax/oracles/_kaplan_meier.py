"""`kaplan_meier`: the chance that each bid wins, from market prices that are seen only on a win.

A price's level is the lowest bid that would win. A losing bid shows that the level is above its
own. Where even a win shows no price, `WinRates` bounds the chances from wins and losses alone.
"""

from __future__ import annotations

import math
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core.arrays import select, take
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.protocols.messages import NINETY_PERCENT
from cbwk_jax.oracles._forgetting import forgetting
from cbwk_jax.types import Estimate, Observation, Oracle, Sample, Task, component

# The prior weight of reward = value: in clicks if values are at most 1, and otherwise in wins.
_TRUSTED_CLICKS, _TRUSTED_VALUES = 4.0, 200.0
_FADE = 0.9  # auctions forgotten per unpriced one, since early imputed levels were poor guesses


@component
class PriceCounts:
    """Counts for each level. Under first price, `unpriced` counts auctions that showed no price.

    Attributes:
        reached: The auctions whose price is known to be at this level or above.
        ended: Those whose price was at this level, and `prices` is the sum of their prices.
        won: `[2]`, the summed rewards of all wins, and their summed values.
    """

    reached: Array
    ended: Array
    prices: Array
    unpriced: WinRates | None
    won: Array


def hazards(counts: PriceCounts) -> tuple[Array, Array]:
    """h = P(level = j | level ≥ j), and the number n of auctions that it is estimated from.

    The prior is one auction, spread evenly over the levels and one more that no bid wins.
    """
    cells = len(counts.reached) + 1
    reached = counts.reached + (1 - jnp.arange(cells - 1) / cells)
    return (counts.ended + 1 / cells) / reached, reached


def chances_to_lose(hazard: Array) -> Array:
    """S(j) = Π over levels up to j of (1 − hazard) (Kaplan and Meier 1958)."""
    return jnp.cumprod(1 - hazard)


def greenwood_deviation(loses: Array, hazard: Array, reached: Array) -> Array:
    """S √Σ h/((1 − h)(n + 1)), the standard deviation of S."""
    return loses * jnp.sqrt(jnp.cumsum(hazard / (jnp.maximum(1 - hazard, 1e-9) * (reached + 1))))


def reward_per_value(won: Array, scale: Array) -> Array:
    """Σr/Σv. It is 1 unless values only predict the rewards, as chances of a click do."""
    prior = jnp.where(scale <= 1, _TRUSTED_CLICKS, _TRUSTED_VALUES * scale)
    return jnp.maximum(won[0] + prior, 0.0) / (won[1] + prior)


def _chances_of_levels(loses: Array, hazard: Array) -> Array:
    return jnp.append(1.0, loses[:-1]) * hazard


def _wilson_lower(successes: Array, trials: Array, z: float) -> Array:
    """The lower end of Wilson's score interval of z deviations. It is 0 without trials."""
    variance = jnp.maximum(successes * (trials - successes), 0.0) / jnp.maximum(trials, 1e-9)
    margin = z * jnp.sqrt(variance + z**2 / 4)
    return jnp.maximum(successes + z**2 / 2 - margin, 0.0) / (trials + z**2)


def _rising_lower_bound(successes: Array, trials: Array) -> Array:
    """A lower bound on a rising chance, pooled over the 1, 2, 4, ... levels that end at each."""
    z = 1.5 + 0.22 * math.log(len(trials))  # so that the best of many bounds still holds in 95%
    best, width = _wilson_lower(successes, trials, z), 1
    while width < len(trials):
        successes, trials = (x + jnp.pad(x, (width, 0))[:-width] for x in (successes, trials))
        best, width = jnp.maximum(best, _wilson_lower(successes, trials, z)), 2 * width
    return lax.cummax(best)


@component
class WinRates:
    """The number of `bids` and `wins` at each level, and bounds on its chance of winning.

    The chance rises with the bid, so lower bids bound it from below, and higher bids from above.
    """

    bids: Array
    wins: Array
    lower: Array
    upper: Array

    @staticmethod
    def unknown(n_levels: int) -> WinRates:
        zeros = jnp.zeros(n_levels)
        return WinRates(zeros, zeros, zeros, zeros + 1)

    def after(self, arm: Array, has_won: Array, weight: Array) -> WinRates:
        added = weight * (jnp.arange(len(self.bids)) == arm)
        bids, wins = self.bids + added, self.wins + added * has_won
        lower = _rising_lower_bound(wins, bids)
        upper = 1 - _rising_lower_bound((bids - wins)[::-1], bids[::-1])[::-1]
        return WinRates(bids, wins, jnp.minimum(lower, upper), jnp.maximum(lower, upper))


@component
class KaplanMeier(Oracle):
    with_shared_context = "whole"
    learns_across_arms = True

    def check(self, task: Task) -> None:
        if task.auction is None or task.n_targets != 2:
            raise ValueError(
                "kaplan_meier models the reward and the cost of envs.auctions together, so it "
                "needs such a world, and no cost_oracle"
            )

    def init(self, task: Task, draws: Draws) -> PriceCounts:
        assert task.auction
        unpriced = WinRates.unknown(task.n_arms) if task.auction.is_first_price else None
        zeros = jnp.zeros(task.n_arms)
        return PriceCounts(zeros, zeros, zeros, unpriced, jnp.zeros(2))

    def predict(self, task: Task, state: PriceCounts, observation: Observation) -> Estimate:
        assert task.auction
        bids, (hazard, reached) = task.auction.bids, hazards(state)
        loses, paid = chances_to_lose(hazard), bids
        wins = jnp.cumsum(levels := _chances_of_levels(loses, hazard))
        if not task.auction.is_first_price:
            prior = 1 / (task.n_arms + 1)
            paid = jnp.cumsum(levels * (state.prices + prior * bids) / (state.ended + prior)) / wins
        value = observation.features[0, 0] * reward_per_value(state.won, task.scales[0])
        on_a_win = jnp.stack([jnp.full_like(bids, value), paid])
        deviation = greenwood_deviation(loses, hazard, reached)
        lower, upper = wins - NINETY_PERCENT * deviation, wins + NINETY_PERCENT * deviation
        if (rates := state.unpriced) is not None:
            # Greenwood's formula would treat imputed levels as observed, and be too narrow.
            inside = jnp.clip(wins, rates.lower, rates.upper)
            width = (rates.upper - rates.lower) / (2 * NINETY_PERCENT)
            own = inside, 1 - inside, rates.lower, rates.upper, width
            usual = wins, loses, lower, upper, deviation
            wins, loses, lower, upper, deviation = select(rates.bids.sum() > 0, own, usual)
        ends, size = (on_a_win * lower, on_a_win * upper), abs(on_a_win)
        each = on_a_win * wins, jnp.minimum(*ends), jnp.maximum(*ends)
        mean, lower, upper = (jnp.clip(x, task.ranges[:, :1], task.ranges[:, 1:]) for x in each)
        return Estimate(mean, lower, upper, size * deviation, size * jnp.sqrt(wins * loses))

    def update(self, task: Task, state: PriceCounts, sample: Sample) -> PriceCounts:
        assert task.auction
        bids, is_covered = task.auction.bids, jnp.arange(task.n_arms) <= sample.arm
        if sample.revealed is not None:
            has_won, price = sample.revealed[0] > 0, sample.revealed[1]
        else:
            has_won, price = (sample.values != 0).any(), sample.values[1]
        if (unpriced := state.unpriced) is not None and sample.revealed is None:
            unpriced = unpriced.after(sample.arm, has_won, sample.weight)
            # A win only bounds the price, so spread it over the levels below (Turnbull's EM).
            hazard = hazards(state)[0]
            shares = _chances_of_levels(chances_to_lose(hazard), hazard) * is_covered
            ended = shares / shares.sum()
            reached = jnp.maximum(1 - jnp.cumsum(ended) + ended, ended) * is_covered
            kept = 1 - sample.weight * _FADE / (state.reached[0] + 2)
            faded = self.forget(task, replace(state, unpriced=None), kept, sample.round)
            state = replace(faded, won=state.won)
        else:
            price = jnp.minimum(price, take(bids, sample.arm))
            reached = jnp.append(True, bids[:-1] < price)
            ended = reached & (bids >= price)
        weight = sample.weight * has_won
        return PriceCounts(
            state.reached + sample.weight * jnp.where(has_won, reached, is_covered),
            state.ended + weight * ended,
            state.prices + weight * ended * price,
            unpriced,
            state.won + weight * jnp.stack([sample.values[0], sample.features[0]]),
        )

    def forget(self, task: Task, state: PriceCounts, kept: Array, round: Array) -> PriceCounts:
        rates = state.unpriced
        rates = rates and replace(rates, bids=kept * rates.bids, wins=kept * rates.wins)
        counts = kept * state.reached, kept * state.ended, kept * state.prices
        return PriceCounts(*counts, rates, kept * state.won)


@factory
def kaplan_meier(*, memory: float | None = None) -> Oracle:
    """For `envs.auctions`: one distribution of the market price, which every bid learns from.

    It assumes that the price is independent of the impression's value. Its bounds are 90% intervals
    of the chance of winning. If the rewards of wins differ from their values, as clicks do from
    their predicted chances, it learns the ratio.

    Args:
        memory: An auction this many rounds old counts 1/e as much as a new one.
    """
    return KaplanMeier() if memory is None else forgetting(KaplanMeier(), memory)
