"""Repeated auctions, in which the arms are the bids."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import take
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.labels import by_row
from cbwk_jax.core.protocols.auction import rounding_of
from cbwk_jax.core.protocols.environment import as_drawn
from cbwk_jax.data.tables.ranges import packed_costs
from cbwk_jax.envs._timetable import ORDERS, check_rows_last, quickly_shuffled_row
from cbwk_jax.types import Auction, Demand, Environment, Scaling, Spec, State, component, static

RULES = ("second_price", "first_price")
MOST_BIDS = 100_000


class Impression(NamedTuple):
    """The value and the price are `numbers` of one array, so that one read fetches both."""

    row: Array
    numbers: Array

    @property
    def value(self) -> Array:
        return self.numbers[..., 0]

    @property
    def price(self) -> Array:
        return self.numbers[..., 1]


def outcome(auction: Auction, impression: Impression, arm: Array) -> Array:
    """The value and the payment if the bid is at least the price, and else nothing."""
    bid = auction.bid(arm)
    paid = bid if auction.is_first_price else impression.price
    return jnp.where(bid >= impression.price, jnp.stack([impression.value, paid]), 0.0)


def drawn_row(order: str, n_rows: int, draws: Draws) -> Array:
    if order == "shuffled":
        return quickly_shuffled_row(draws.round, n_rows, draws.at(0).bits("order"))
    if order == "given":
        return jnp.minimum(draws.round, n_rows - 1).astype(jnp.int32)
    return draws.integers("context", n_rows)


@component
class Auctions(Environment):
    """Replays `rows` of a value and a price. The price is in the context, so there is no noise."""

    spec: Spec
    rows: Array
    order: str = static()

    @property
    def _auction(self) -> Auction:
        assert self.spec.auction
        return self.spec.auction

    @property
    def contexts_ahead(self) -> int:
        return 32 if self.order == "shuffled" else 1

    def _impression(self, row: Array) -> Impression:
        return Impression(row, take(self.rows, row))

    def check_horizon(self, horizon: int) -> None:
        check_rows_last(self.order, len(self.rows), horizon)

    def context(self, instance: State, draws: Draws) -> Impression:
        return self._impression(drawn_row(self.order, len(self.rows), draws))

    def features(self, instance: State, context: Impression) -> Array:
        return jnp.full((self.spec.n_arms, 1), context.value)

    def mean(self, instance: State, context: Impression, arm: Array) -> Array:
        return outcome(self._auction, context, arm)

    def extreme_arms(self, instance: State, context: Impression) -> Array | None:
        """The least bid that wins, and the greatest."""
        auction, price, last = self._auction, context.price, self.spec.n_arms - 1
        below = auction.greatest_within(price) % (last + 1)
        return jnp.stack([jnp.minimum(below + (auction.bid(below) < price), last), last])

    def reveal(self, instance: State, context: Impression, arm: Array, noise: State) -> Array:
        price = context.price
        return jnp.where(self._auction.bid(arm) >= price, jnp.stack([jnp.ones(()), price]), 0.0)

    def row(self, context: Impression) -> Array:
        return context.row

    def support(self, instance: State) -> tuple[Impression, Array]:
        n = len(self.rows)
        return jax.vmap(self._impression)(jnp.arange(n, dtype=jnp.int32)), jnp.full(n, 1 / n)

    def demand_by_round(self, instance: State, draws: Draws, start: int, end: int) -> list[Demand]:
        if self.order == "given":
            return [as_drawn(self, instance, draws, start, end)]
        return [Demand(start, end, self, instance, *self.support(instance))]


@component
class PricesByValue:
    """The prices, sorted within each group of rows that have the same value.

    Attributes:
        spans: `[X, 2]`, where each row's group starts and ends.
        averages: The mean of each group's prices up to each place.
    """

    spans: Array
    prices: Array
    averages: Array
    largest: int = static()

    @staticmethod
    def of(values: np.ndarray, prices: np.ndarray) -> PricesByValue:
        order = np.lexsort((prices, values))
        spans = np.stack(
            [values[order].searchsorted(values, side) for side in ("left", "right")], 1
        )
        sums, starts = np.append(0, prices[order].cumsum(dtype=float)), spans[order, 0]
        averages = (sums[1:] - sums[starts]) / (np.arange(len(order)) + 1 - starts)
        arrays = jnp.asarray(spans, jnp.int32), jnp.asarray(prices[order]), jnp.asarray(averages)
        return PricesByValue(*arrays, int(np.diff(spans).max()))

    def beaten(self, row: Array, bid: Array) -> tuple[Array, Array]:
        """The share of the row's group that the bid wins, and their mean price."""
        start, end = take(self.spans, row)
        place = start
        for bit in reversed(range(self.largest.bit_length())):
            tried = jnp.minimum(place + (1 << bit), end)
            place = jnp.where(take(self.prices, tried - 1) <= bid, tried, place)
        return (place - start) / (end - start), take(self.averages, jnp.maximum(place - 1, start))


@component
class DrawnAuctions(Auctions):
    """Draws rows at random. The price is noise, so means average all rows of the same value."""

    by_value: PricesByValue
    distinct: tuple[Array, Array]

    def mean(self, instance: State, context: Impression, arm: Array) -> Array:
        bid = self._auction.bid(arm)
        chance, price = self.by_value.beaten(context.row, bid)
        paid = bid if self._auction.is_first_price else price
        return chance * jnp.stack([context.value, paid])

    def extreme_arms(self, instance: State, context: Impression) -> Array | None:
        is_alone = self.by_value.largest == 1
        return Auctions.extreme_arms(self, instance, context) if is_alone else None

    def noise(self, draws: Draws) -> Impression:
        return self.context(None, draws)

    def observe(self, mean: Array, arm: Array, noise: Impression) -> Array:
        return outcome(self._auction, noise, arm)

    def support(self, instance: State) -> tuple[Impression, Array]:
        return jax.vmap(self._impression)(self.distinct[0]), self.distinct[1]


def _arm_costs(prices: np.ndarray, bids: np.ndarray, is_first_price: bool, most: float) -> Any:
    """Each bid's mean, variance and greatest cost (the bid itself), for an agent's holds."""
    ordered, bids = np.sort(prices).astype(float), bids.astype(float)
    won = ordered.searchsorted(bids, "right")
    mean, square = (
        (won * bids**n if is_first_price else np.append(0, (ordered**n).cumsum())[won])
        / len(prices)
        for n in (1, 2)
    )
    statistics = (x[:, None] for x in (mean, (square - mean**2).clip(0), bids))
    return packed_costs(*statistics, np.full(len(bids), len(prices)), [[0, 1], [0, most]])  # type: ignore[call-arg]


def _column(name: str, given: Any) -> np.ndarray:
    if checks.traced(given):
        raise ValueError(f"{name} must be known numbers, so call auctions outside jit and vmap")
    column = checks.array(name, given, at_least=0)
    if column.ndim != 1 or not column.size:
        raise ValueError(f"{name} must be a list of numbers, got shape {list(column.shape)}")
    return column


def checked_bids(given: Any) -> np.ndarray:
    if hasattr(given, "__len__"):
        checks.count("the number of bids", len(given), at_most=MOST_BIDS)
    bids = _column("bids", given)
    checks.refuse_entries("bids", bids, np.diff(bids, prepend=-1) <= 0, "above the one before")
    return bids


def on_the_bids(prices: np.ndarray, bids: np.ndarray) -> np.ndarray:
    """Lower a price to a bid that it exceeds only by rounding. Whole numbers are taken as exact."""
    below = bids[np.maximum(bids.searchsorted(prices, "right") - 1, 0)]
    is_exact = (prices % 1 == 0) & (below % 1 == 0)
    return np.where(
        (abs(prices - below) <= rounding_of(prices)) & ~is_exact, np.minimum(below, prices), prices
    )


def bidders_units(values: np.ndarray, most: float) -> dict[str, Any]:
    """The spec's fields that follow from a bidder's `values`, and the `most` that a win costs."""
    ranges = checks.array("ranges", [[0, values.max()], [0, most]])
    return {"ranges": ranges, "scaling": Scaling.of(values[:, None, None])}


def bidders_spec(values: np.ndarray, auction: Auction, most: float) -> Spec:
    return Spec(
        **bidders_units(values, most),
        n_arms=len(auction.bids),
        n_features=1,
        null_arm=True,
        arm_names=tuple(np.format_float_positional(bid, trim="-") for bid in auction.bids),
        resource_names=("cost",),
        shared_context=True,
        n_revealed=2,
        auction=auction,
    )


@factory
def auctions(
    values: Any,
    prices: Any,
    *,
    bids: Any = range(301),
    rule: str = "second_price",
    order: str = "given",
) -> Environment:
    """Bid on one impression in each round. The arms are the bids, and the null arm is no bid.

    The one feature is the impression's value. A bid wins if it is at least the market price, and
    then earns the value and pays in the resource `"cost"`. The price is shown only on a win:
    `revealed` is then (1, price), and else (0, 0).

    Args:
        values: `[X]`, such as each impression's chance of a click; or one number for all.
        prices: `[X]`, the highest other bids. Two Series are paired by their labels.
        bids: In increasing order; at most 100,000 of them.
        rule: A win pays the price under `"second_price"`, and the bid under `"first_price"`.
        order: `"given"` or `"shuffled"` replays the rows, none twice, and the benchmarks then know
            each one's price. `"random"` draws them, and the benchmarks know only which prices go
            with each value.

    Examples:
        >>> import cbwk_jax as cb
        >>> env = cb.envs.auctions([1, 2, 4], [3, 5, 4], bids=range(10))
        >>> trials = cb.run_trials(env, cb.policies.linear_bid(2), 3, [100])
        >>> trials.reward.item(), trials.spent.item()
        (4.0, 4.0)
    """
    is_first_price = checks.choice("rule", rule, RULES) == "first_price"
    order = checks.choice("order", order, ORDERS)
    values, prices = by_row(values=values, prices=prices)
    prices = on_the_bids(_column("prices", prices), bids := checked_bids(bids))
    values = _column("values", values if np.ndim(values) else [values] * len(prices))
    if len(values) != len(prices):
        raise ValueError(f"values has {len(values)} rows, and prices has {len(prices)}")
    if prices.min() > bids[-1]:
        raise ValueError(
            f"no bid can win: the greatest is {bids[-1]:g}, and the least price {prices.min():g}"
        )
    most = bids[-1] if is_first_price else min(bids[-1], prices.max())
    spec = bidders_spec(values, Auction.of(bids, is_first_price), most)
    spec = replace(spec, arm_costs=_arm_costs(prices, bids, is_first_price, most))
    rows = jnp.asarray(np.c_[values, prices])
    if order != "random":
        return Auctions(spec, rows, order)
    _, firsts, counts = np.unique(values, return_index=True, return_counts=True)
    distinct = jnp.asarray(firsts, jnp.int32), jnp.asarray(counts / len(values), float)
    return DrawnAuctions(spec, rows, order, PricesByValue.of(values, prices), distinct)
