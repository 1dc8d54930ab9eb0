"""Auctions, the bidders, and the oracle that learns from censored prices."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cbwk_jax as cb
from cbwk_jax import oracles, policies
from cbwk_jax.envs._timetable import quickly_shuffled_row
from cbwk_jax.types import Auction, Estimate, Observation, Sample, Task

RANDOM = np.random.default_rng(0)
VALUES, PRICES = RANDOM.integers(1, 5, 5000) / 4, RANDOM.integers(0, 90, 5000)
UNEVEN = [2, 3, 5.5, 20, 41, 70]


def replay(rows, bids, is_first_price, budget, wish):
    """`wish(value, t, left, last cost)` is the most to bid."""
    arms, reward, left, cost = [], 0, budget, 0
    for t, (value, price) in enumerate(zip(VALUES[rows], PRICES[rows], strict=True)):
        arm = np.searchsorted(bids, min(wish(value, t, left, cost), left), "right") - 1
        wins = arm >= 0 and bids[arm] >= price
        cost = wins * (bids[arm] if is_first_price else price)
        arms.append(arm % (len(bids) + 1))
        reward, left = reward + wins * value, left - cost
    return arms, reward, budget - left


@pytest.mark.parametrize(("rule", "bids"), [("second_price", range(80)), ("first_price", UNEVEN)])
def test_numpy_replays_the_linear_bidder(engine, rule, bids):
    env = cb.envs.auctions(VALUES, PRICES, bids=bids, rule=rule, order="shuffled")
    trials = cb.run_trials(env, policies.linear_bid(50), 330, [900, 0], 2, trace=True)
    for budget, amount in enumerate([900, 0]):
        rows = np.asarray(trials.trace.context[budget, 1])
        arms, reward, spent = replay(
            rows, bids, rule == "first_price", amount, lambda v, *_: 50 * v
        )
        assert trials.trace.action[budget, 1].tolist() == arms and len(set(rows)) == 330
        assert (trials.reward[budget, 1], trials.spent[budget, 1, 0]) == (reward, spent)
        assert (
            trials.pulls[budget, 1].tolist() == np.bincount(arms, minlength=len(bids) + 1).tolist()
        )
    drawn = jax.vmap(lambda t: env.context(None, cb.Draws.for_trial(0, 1).at(t)).row)
    assert rows.tolist() == drawn(np.arange(330)).tolist()


@pytest.mark.parametrize("bids", [range(4), range(3, 9), [2.5], [1e10], UNEVEN])
def test_the_greatest_bid_within_an_amount(bids):
    bids = np.array(bids, np.float32)
    amounts = np.r_[bids, np.nextafter(bids, -1) - 1e-30, -np.inf, -0.5, 3e38, np.inf].astype("f4")
    auction, expected = Auction.of(bids, True), bids.searchsorted(amounts, "right") - 1
    assert auction.greatest_within(amounts).tolist() == (expected % (len(bids) + 1)).tolist()
    assert auction.bid(np.arange(len(bids))).tolist() == bids.tolist()


def test_numpy_replays_the_bidder_that_paces():
    dual, before = 1 / 79, 3000

    def wish(value, t, left, cost):
        nonlocal dual, before
        dual *= max(1 + (cost - before / (401 - t)) / (3000 * 79) ** 0.5, 0.5) if t else 1
        before = left
        return value / dual + 1e-9

    env = cb.envs.auctions(VALUES, PRICES, bids=range(80))
    trials = cb.run_trials(env, policies.paced_bid(), 400, [3000], trace=True)
    arms, reward, spent = replay(np.arange(400), range(80), False, 3000, wish)
    assert (trials.trace.action[0, 0] == np.array(arms)).mean() > 0.98
    assert (trials.reward.item(), trials.spent.item()) == (reward, spent) and spent > 2900


@pytest.mark.parametrize("n", [4099, 156_063])
def test_a_shuffle_plays_each_row_once_in_no_order(n):
    shuffle = jax.jit(jax.vmap(quickly_shuffled_row, (0, None, 0)), static_argnums=1)
    places = np.arange(n, dtype=np.uint32)
    rows = np.asarray(shuffle(places, n, np.full(n, 7, np.uint32)))
    assert (np.sort(rows) == places).all()
    keys = np.random.default_rng(1).integers(2**32, size=n, dtype=np.uint32)
    first, second = (np.asarray(shuffle(places * 0 + t, n, keys)) for t in (0, 1))
    for pair in [(places, rows), (rows[1:], rows[:-1]), (first, second), (first % 8, second % 8)]:
        assert stats.chisquare(np.histogram2d(*pair, 8)[0].ravel()).pvalue > 1e-3


@pytest.mark.parametrize("rule", ["second_price", "first_price"])
def test_a_drawn_price_is_noise_given_the_value(rule):
    env = cb.envs.auctions(VALUES, PRICES, bids=UNEVEN, rule=rule, order="random")
    contexts, weights = env.support(None)
    found = jax.vmap(env.means, (None, 0))(None, contexts)
    for value, weight, means in zip(contexts.value, weights, found, strict=True):
        own, bids = PRICES[value == VALUES, None], np.array(UNEVEN)
        paid = (own <= bids) * (bids if rule == "first_price" else own)
        np.testing.assert_allclose(means, [value * (own <= bids).mean(0), paid.mean(0)], rtol=1e-5)
        assert weight == pytest.approx(len(own) / 5000)


@pytest.mark.parametrize("rule", ["second_price", "first_price"])
@pytest.mark.thorough(rule=["second_price"])
def test_the_hindsight_value_is_the_fractional_knapsacks(rule):
    env = cb.envs.auctions(VALUES, PRICES, bids=UNEVEN, rule=rule)
    values, prices = (x[:200][PRICES[:200] <= 70] for x in (VALUES, PRICES))
    costs = np.take(UNEVEN, np.searchsorted(UNEVEN, prices)) if rule == "first_price" else prices
    order = np.argsort(costs / values)
    expected = np.interp(1000, costs[order].cumsum(), values[order].cumsum())
    assert cb.hindsight_value(env, 200, [1000]).item() == pytest.approx(expected, rel=1e-4)


def taught(is_first_price, is_revealed, n):
    """The estimates for a value of 2, after n random bids. Also which won, and what was seen."""
    bids, arms = np.arange(0, 90, 10, np.float32), np.random.default_rng(2).integers(9, size=n)
    auction, oracle = Auction.of(bids, is_first_price), oracles.kaplan_meier()
    task = Task(np.array([[0, 2], [0, 80.0]]), 9, 1, n, auction=jax.tree.map(jnp.array, auction))
    won = bids[arms] >= PRICES[:n]
    values = np.c_[won, won * (bids[arms] if is_first_price else PRICES[:n])].astype(np.float32)
    samples = Sample(np.ones((n, 1)), arms, values, np.ones(n), np.arange(n))
    samples = replace(samples, revealed=np.c_[won, won * PRICES[:n]] if is_revealed else None)
    start = oracle.init(task, None)
    state = jax.lax.scan(lambda x, own: (oracle.update(task, x, own), None), start, samples)[0]
    estimate = oracle.predict(task, state, Observation(jnp.full((9, 1), 2.0), n, None))
    return estimate, won, np.where(won, np.ceil(PRICES[:n] / 10) * 10, bids[arms])


def test_kaplan_meier_matches_scipy_and_the_true_costs():
    estimate, won, seen = taught(False, True, 5000)
    theirs = stats.ecdf(stats.CensoredData(seen[won], right=seen[~won])).cdf
    bids = np.arange(0, 90, 10)
    np.testing.assert_allclose(estimate.mean[0] / 2, theirs.evaluate(bids), atol=1e-3)
    ends = theirs.confidence_interval(0.9)
    np.testing.assert_allclose(estimate.upper[0] / 2, ends.high.evaluate(bids), atol=1e-3)
    costs = (PRICES[:, None] * (PRICES[:, None] <= bids)).mean(axis=0)
    np.testing.assert_allclose(estimate.mean[1], costs, rtol=0.06, atol=0.01)


@pytest.mark.parametrize("is_first_price", [False, True])
def test_it_learns_from_payments_alone_where_no_price_is_revealed(is_first_price):
    chances = (PRICES[:, None] <= np.arange(0, 90, 10)).mean(axis=0)
    np.testing.assert_allclose(
        taught(is_first_price, False, 5000)[0].mean[0] / 2, chances, atol=0.06
    )


@cb.component
class SumsPrices(cb.types.Oracle):
    """A user's oracle, whose estimate of the top bid's reward is the sum of the prices so far."""

    with_shared_context = "whole"

    def init(self, task, draws):
        return jnp.zeros(())

    def predict(self, task, state, observation):
        means = jnp.zeros((2, task.n_arms)).at[0, -1].set(1 + state)
        return Estimate(means, means, means)

    def update(self, task, state, sample):
        return state + sample.weight * sample.revealed[1]


@pytest.mark.parametrize("delay", [0, 2])
def test_a_users_oracle_sees_the_price_on_a_win_alone(delay):
    env = cb.envs.auctions(1, [3, 9, 4, 7, 1, 2, 5], bids=[1, 6], rule="first_price")
    env = cb.envs.delayed(env, cost=delay)
    trials = cb.run_trials(env, policies.greedy(SumsPrices()), 7, [99], trace=True)
    expected = 1 + np.array([0] * delay + [0, 3, 3, 7, 7, 8, 10])[:7]
    assert trials.trace.reward_estimate[0, 0].tolist() == expected.tolist()


@pytest.mark.parametrize("rule", ["first_price", "second_price"])
@pytest.mark.thorough(rule=["second_price"])
def test_auto_earns_most_of_the_fluid_value_at_a_thousand_levels(rule):
    """For P(price ≤ b) = √b, a round can earn 0.05^⅓ under first price, and 0.15^⅓ under second."""
    prices, bids = ((np.arange(20_000) + 0.5) / 20_000) ** 2, np.linspace(0.01, 1, 1000)
    env = cb.envs.auctions(1, prices, bids=bids, rule=rule, order="random")
    trials = cb.run_trials(env, policies.auto(), 2000, [100], 4)
    assert trials.reward.mean() > 0.95 * 2000 * (0.05 if rule == "first_price" else 0.15) ** (1 / 3)


def test_an_agent_bids_within_a_cap_and_keeps_its_bids_in_a_file(tmp_path):
    env, policy = cb.envs.auctions(VALUES, PRICES, bids=range(80)), policies.auto()
    agent = cb.Agent(
        policy, env.spec, 600, 9000, constraints=[cb.at_most("cost", 20, per="reward")]
    )
    for t, (value, price) in enumerate(zip(VALUES[:600], PRICES, strict=False)):
        wins = price <= (choice := agent.act([value])).arm < 80
        agent.learn(choice.id, wins * value, wins * price)
        if t == 300:
            agent.save(tmp_path / "a")
            agent = cb.Agent.load(tmp_path / "a", policy)
    assert 17 < agent.status()["constraints"]["cost per reward <= 20"]["value"] <= 20
    with pytest.raises(ValueError, match="bids are fixed"):
        agent.add_arm("80")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": [1, 2]}, "values has 2 rows, and prices has 3"),
        ({"prices": [1, math.nan, 2]}, r"prices\[1\] must be finite"),
        ({"prices": [1, -1, 2]}, r"prices\[1\] must be at least 0"),
        ({"bids": [1, 3, 3]}, r"bids\[2\] must be above the one before"),
        ({"bids": range(10**9)}, "number of bids must be from 1 to 100000"),
        ({"bids": [0.5]}, "no bid can win"),
        ({"rule": "dutch"}, "rule must be one of"),
    ],
)
def test_bad_auctions_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        cb.envs.auctions(**{"values": 1, "prices": [1, 2, 3]} | change)


@pytest.mark.parametrize(
    "policy", [policies.linear_bid(1), policies.paced_bid(), policies.pgd(oracles.kaplan_meier())]
)
def test_bidders_need_an_auction(policy):
    with pytest.raises(ValueError, match="envs.auctions"):
        cb.run_trials(cb.envs.linear(), policy, 9, [9])


@pytest.mark.thorough
def test_the_linear_bidder_reproduces_the_ipinyou_table(shared):
    frame = pd.read_csv(shared / "ipinyou-2997.csv.gz")
    table = [
        (1969, 10, 32_198, 203_544, 140.85),
        (3938, 15, 38_967, 270_315, 165.24),
        (7877, 20, 45_912, 363_849, 188.94),
        (15_754, 85, 83_935, 2_450_408, 320.57),
        (31_508, 130, 121_115, 4_805_588, 481.01),
    ]
    with jax.enable_x64():
        env = cb.envs.auctions(frame.pctr, frame.price)
        for budget, base, *expected in table:
            bidder = policies.linear_bid(base * 312_437 / 1386)
            trials = cb.run_trials(env, bidder, 156_000, [156 * budget], periods=156, trace=True)
            wins = (trials.trace.reward_seen > 0).sum()
            assert [wins, trials.spent.item(), round(trials.reward.item(), 2)] == expected


@pytest.mark.parametrize(("unit", "bids"), [(1, range(301)), (100, jnp.linspace(0, 3, 301))])
def test_rounding_loses_no_auction_that_a_bid_ties(unit, bids):
    cents = np.arange(1, 301)
    env = cb.envs.auctions(cents / 100, cents / unit, bids=bids)
    trials = cb.run_trials(env, policies.linear_bid(100 / unit), 300, [1e9], trace=True)
    assert (trials.trace.reward_seen > 0).sum() == 300


def test_series_are_paired_by_their_labels():
    values, prices = pd.Series({"a": 1.0, "b": 5.0}), pd.Series({"b": 9, "a": 1})
    env = cb.envs.auctions(values, prices, bids=[2])
    assert cb.run_trials(env, policies.fixed(0), 2, [9]).reward.item() == 1
    with pytest.raises(ValueError, match="different row labels"):
        cb.envs.auctions(values, prices.rename({"b": "c"}), bids=[2])


@pytest.mark.thorough
def test_without_prices_the_intervals_of_bids_that_were_seldom_made_still_hold():
    bids, oracle, random = jnp.arange(31.0), oracles.kaplan_meier(), np.random.default_rng(0)
    task = Task(jnp.array([[0, 1], [0, 30.0]]), 31, 1, 9, auction=Auction(bids, True))
    arms = np.where(random.random((100, 5000)) < 0.91, 20, random.integers(31, size=(100, 5000)))

    def update(state, row):
        values = row[1] * jnp.array([1, bids[row[0]]])
        return oracle.update(task, state, Sample(jnp.ones(1), row[0], values, 1.0, 0)), None

    def learned(*rows):
        state = jax.lax.scan(update, oracle.init(task, None), rows)[0]
        return oracle.predict(task, state, Observation(jnp.ones((31, 1)), 0, None))

    found = jax.jit(jax.vmap(learned))(arms, random.uniform(-1, 31, arms.shape) <= arms)
    lower, upper, chances = found.lower[:, 0], found.upper[:, 0], (bids + 1) / 32
    assert ((lower <= chances) & (chances <= upper)).mean(axis=0).min() >= 0.85
    assert (upper - lower).mean() < 0.25
