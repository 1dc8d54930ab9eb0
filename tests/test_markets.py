"""Markets of learners, against a NumPy replay, fixed auctions and theory."""

import math
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from scipy import optimize

import cbwk_jax as cb
from cbwk_jax import Bidder, oracles, policies
from experiments.quality import markets as published

VALUES = np.random.default_rng(0).uniform(1, 20, (400, 4)).astype(np.float32)
PACED, BUDGETS = policies.paced_bid(), [150, 90, 240, 330]


def market_of(rivals, values=VALUES, **options):
    return cb.envs.market(values[:, : 1 + len(rivals)], rivals, **{"bids": range(13)} | options)


def paced_market(**options):
    return market_of([Bidder(PACED, budget) for budget in BUDGETS[1:]], **options)


def replay(rows, ties, rule, reserve, periods):
    """Each round's bids and payments by bidder, and the liquid welfare, for four `paced_bid`s."""
    length, allowed = len(rows) // periods, np.array(BUDGETS) / periods
    duals, bids, payments, welfare = VALUES.max(axis=0).astype(float) / 12, [], [], 0
    for t, (values, uniform) in enumerate(zip(VALUES[rows].astype(float), ties, strict=True)):
        if t % length == 0:
            left, won = allowed.copy(), np.zeros(4)
        bid = np.floor(np.minimum(np.minimum(values / duals, left), 12))
        paid, tied = np.zeros(4), np.flatnonzero(bid[1:] == bid[1:].max()) + 1
        place, rest = divmod(uniform * (len(tied) + 1), 1)
        is_first = bid[0] > bid[1:].max() or (bid[0] == bid[1:].max() and place == 0)
        winner = 0 if is_first else tied[int(rest * len(tied))]
        if bid[winner] >= reserve:
            second = max(np.sort(bid)[-2], reserve)
            paid[winner] = bid[winner] if rule == "first_price" else second
            won[winner] += values[winner]
        excess = paid - left / (length - t % length)
        duals, left = duals * np.maximum(1 + excess / np.sqrt(12 * allowed), 0.5), left - paid
        bids.append(bid), payments.append(paid)
        welfare += np.minimum(won, allowed).sum() * ((t + 1) % length == 0)
    return np.array(bids), np.array(payments), welfare


@pytest.mark.parametrize(
    ("rule", "reserve", "periods"), [("second_price", 2.5, 3), ("first_price", 0, 1)]
)
def test_numpy_replays_every_bid_and_payment(engine, rule, reserve, periods, on_cpu):
    with jax.enable_x64():  # so that no rounding moves a bid
        env = paced_market(rule=rule, reserve=reserve)
        first = policies.paced_bid()
        trials = cb.run_trials(env, first, 300, BUDGETS[:1], 2, 5, trace=True, periods=periods)
        ties = jax.vmap(lambda t: cb.Draws.for_trial(5, 1).at(t).uniform("ties"))(np.arange(300))
    trace = jax.tree.map(lambda x: np.asarray(x)[0, 1], trials.trace)
    bids, payments, welfare = replay(trace.context, np.asarray(ties), rule, reserve, periods)
    assert (np.sort(bids)[:, -1] == np.sort(bids)[:, -2]).sum() > 30
    np.testing.assert_array_equal(trace.action, bids[:, 0])
    np.testing.assert_array_equal(trace.recorded["rival_bid"], (bids * (bids >= reserve))[:, 1:])
    np.testing.assert_array_equal(trace.cost_seen, payments[:, :1])
    np.testing.assert_array_equal(trace.recorded["rival_spent"], payments[:, 1:].cumsum(axis=0))
    won = (VALUES[trace.context] * (payments > 0)).sum(axis=0)
    trials = jax.device_get(trials)
    assert not reserve or trials.rivals.reward[0, 1] == pytest.approx(won[1:])
    assert trials.revenue[0, 1] == payments.sum()
    assert trials.liquid_welfare[0, 1] == pytest.approx(welfare)


@cb.component
class Stepwise(cb.types.Policy):
    """Its multiple of the value rises at each refit, and follows the money left at each plan."""

    takes_constraints = True

    def init(self, problem, draws):
        return jnp.float32(0.2)

    def decide(self, problem, state, seen, draws):
        amount = jnp.minimum(state * seen.features[0, 0] + (seen.slack[0] > 0), seen.remaining[0])
        return cb.types.Decision(problem.spec.auction.greatest_within(amount), 0.0, jnp.zeros(1), 1)

    def update(self, problem, state, seen, decision, feedback):
        return state + feedback.revealed[1] / 4096

    def refit_rounds(self, problem):
        return 7, 50

    def refit(self, problem, state, rounds):
        return state + rounds / 512

    def replan(self, problem, state, budget):
        return state + budget.remaining[0] / 8192


def test_a_rival_plays_as_it_would_in_fixed_auctions(engine):
    """The first bidder only sets the prices. A tie that it wins counts as a higher price."""
    policy, prices = Stepwise(), np.random.default_rng(1).integers(0, 5, 400) * 2 + 0.5
    bids, caps = np.arange(25) / 2, [cb.at_most("cost", 0.1, per="reward")]
    values, rules = np.c_[prices, VALUES[:, 0]], {"periods": 4, "carry_over": True}
    options = {"bids": bids, "order": "given"}
    env = cb.envs.delayed(market_of([Bidder(policy, 200, caps)], values, **options), reward=3)
    found = cb.run_trials(env, policies.linear_bid(1), 400, [math.inf], trace=True, **rules)
    recorded = found.trace.recorded
    is_lost_tie = (recorded["rival_bid"][0, 0, :, 0] == prices) & (
        found.trace.cost_seen[0, 0, :, 0] > 0
    )
    alone = cb.envs.auctions(values[:, 1], prices + 0.25 * is_lost_tie, **options)
    alone = cb.envs.delayed(alone, reward=3)
    expected = cb.run_trials(alone, policy, 400, [200], constraints=caps, **rules)
    assert expected.spent.item() > 100 and expected.violation.item() > 0
    for name in "reward", "spent", "violation":
        assert getattr(found.rivals, name).item() == pytest.approx(getattr(expected, name).item())


@pytest.mark.parametrize("stop", ["strict", "paper", "never", "skip"])
@pytest.mark.thorough(stop=["paper", "skip"])
def test_alike_bidders_earn_alike_and_nobody_overspends(stop):
    """All always ask to bid 7, so every auction is a tie until the money runs short."""
    greedy, values = policies.fixed("7"), np.ones((1, 4))
    env = market_of([Bidder(greedy, 100)] * 3, values, rule="first_price")
    trials = cb.run_trials(env, greedy, 58, [100], 4000, stop=stop)
    rewards = np.c_[trials.reward[0], trials.rivals.reward[0]]
    spent = np.c_[trials.spent[0], trials.rivals.spent[0]]
    assert abs(rewards.mean(axis=0) - 14.5).max() < 4 * rewards.std() / 4000**0.5
    assert spent.max() == 100 and (trials.revenue == 4 * 98 + 2 * 2).all()


def test_budgets_of_zero_and_infinity_go_with_periods():
    rivals = [Bidder(policies.linear_bid(1), budget) for budget in (0, math.inf)]
    env = market_of(rivals, np.array([[3, 9, 5]]))
    trials = cb.run_trials(env, policies.linear_bid(1), 6, [0, math.inf], periods=2)
    assert trials.rivals.spent[:, 0].tolist() == [[0, 0], [0, 18]]
    assert trials.liquid_welfare.tolist() == [[30], [30]]


def test_rivals_draw_apart_from_each_other_and_from_the_policy():
    random = policies.uniform(oracles.arm_mean())
    env = market_of([Bidder(random, math.inf)] * 2)
    trace = cb.run_trials(env, random, 400, [math.inf], trace=True).trace
    bids = np.c_[trace.action[0, 0] % 13, trace.recorded["rival_bid"][0, 0]]
    assert abs(np.corrcoef(bids.T) - np.eye(3)).max() < 0.2


# ---- Theory, with values that are uniform from 0 to 1000

UNIFORM = np.random.default_rng(2).uniform(0, 1000, (100_000, 4))


@pytest.mark.parametrize(("rule", "multiplier"), [("first_price", 0.75), ("second_price", 1)])
def test_both_rules_bring_the_same_revenue(rule, multiplier):
    policy = policies.linear_bid(multiplier)
    env = market_of([Bidder(policy, math.inf)] * 3, UNIFORM, bids=range(1001), rule=rule)
    revenue = cb.run_trials(env, policy, 10**5, [math.inf], 4).revenue.mean()
    assert revenue / 10**5 == pytest.approx(600, rel=0.005)


def test_first_price_multipliers_solve_eisenberg_and_gales_program():
    rivals = [Bidder(PACED, 100 * 10**5), Bidder(PACED, 200 * 10**5)]
    env = market_of(rivals, UNIFORM, bids=range(1001), rule="first_price")
    curve = cb.run_trials(env, PACED, 10**5, [50 * 10**5], 4).curve
    prices = np.concatenate([curve.prices, curve.recorded["rival_prices"]], axis=3)[0, :, 20:90]
    assert 1 / prices.mean(axis=(0, 1)) == pytest.approx([0.364, 0.439, 0.550], rel=0.015)


def test_two_second_price_pacers_settle_where_balseiro_and_gur_say():
    policy = published.DualPacing(np.float32(1))
    env = market_of([Bidder(policy, 100 * 10**5)], UNIFORM, bids=range(1001))
    trace = cb.run_trials(env, policy, 10**5, [100 * 10**5], trace=True).trace
    values, bids = UNIFORM[trace.context[0, 0], 1], trace.recorded["rival_bid"][0, 0, :, 0] + 0.5
    assert values[20_000:90_000].sum() / bids[20_000:90_000].sum() - 1 == pytest.approx(2 / 3, 0.03)


@pytest.mark.thorough
def test_a_published_cell():
    found = np.mean([published.published_run(21, seed) for seed in range(8)], axis=0)
    assert found == pytest.approx([2252.8, 4349.4], rel=1e-3)


def test_five_autos_neither_tie_nor_leave_money_under_first_price():
    """Five `paced_bid`s earn 51,300. Pacing on estimated costs earned 44,000, and spent 91%."""
    env = published.market_of(published.lognormal_values(5, 1), policies.auto(), "first_price")
    trials = cb.run_trials(env, policies.auto(), 5000, [20_000], 4)
    assert trials.rivals.reward.mean() > 0.96 * 51_300 and trials.rivals.spent.min() > 19_900


# ---- Faults


@cb.component
class Failing(cb.types.Policy):
    """From round 20, its state or its estimate is NaN, and it goes on bidding 1."""

    in_state: bool = cb.static()

    def init(self, problem, draws):
        return jnp.zeros(3000)

    def decide(self, problem, state, seen, draws):
        estimate = jnp.where((seen.round >= 20) & (not self.in_state), jnp.nan, 0)
        return cb.types.Decision(1, estimate, jnp.zeros(1), 1.0)

    def update(self, problem, state, seen, decision, feedback):
        return jnp.where((seen.round >= 20) & self.in_state, jnp.nan, state)


@pytest.mark.parametrize("in_state", [True, False])
def test_a_rivals_nan_flags_the_trial_even_after_the_policy_has_stopped(in_state, engine):
    env = market_of([Bidder(Failing(in_state), 99)] * 2, rule="first_price")
    trials = cb.run_trials(env, policies.fixed("2"), 30, [4, 99], stop="paper")
    assert trials.rounds[0, 0] == 2 and not trials.finite.any()
    assert np.isnan([trials.reward, trials.revenue, trials.rivals.spent[..., 0]]).all()


@pytest.mark.thorough
def test_an_edit_of_a_rivals_new_plan_is_noticed(monkeypatch):
    def spent():
        env = market_of([Bidder(Stepwise(), 900, [cb.at_most("cost", 9)])], rule="first_price")
        return cb.run_trials(env, policies.linear_bid(0), 40, [9], periods=2).rivals.spent.item()

    before = spent()
    monkeypatch.setattr(Stepwise, "replan", lambda self, problem, state, budget: 0 * state)
    assert spent() < 0.75 * before


@cb.component
class Misshapen(Failing):
    def decide(self, problem, state, seen, draws):
        return cb.types.Decision(1, 0.0, jnp.zeros(2), 1.0)


@pytest.mark.parametrize(
    ("rivals", "options", "message"),
    [
        ([Bidder(PACED, 1)] * 4, {}, r"shape \[impressions, 5\].*got shape \[400, 4\]"),
        ([Bidder(PACED, 1)], {"values": -VALUES}, "values"),
        ([], {}, "a list of Bidders"),
        ([PACED], {}, r"rivals\[0\] must be .*Bidder"),
        ([Bidder(PACED, -1)], {}, r"rivals\[0\]'s budget"),
        ([Bidder(PACED, [1, 2])], {}, "must be one number"),
        ([Bidder(PACED, 1)], {"reserve": 13}, "no bid can win"),
        ([Bidder(PACED, 1)], {"order": "given"}, "400 rows"),
        ([Bidder(policies.greedy(oracles.exact()), 1)], {}, "sees true means"),
        ([Bidder(PACED, 1), Bidder(policies.fixed("99"), 1)], {}, r"rivals\[1\] cannot bid"),
        ([Bidder(PACED, 1, [cb.at_least("reward", 1)])], {}, "cannot take constraints"),
        ([Bidder(Misshapen(True), 1)], {}, "cannot bid: .*cost_estimate"),
    ],
)
def test_bad_markets_are_refused_before_the_run(rivals, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cb.simulator(market_of(rivals, **options), 500, 9)


# ---- Sweeps


def knapsack(values, costs, budget):
    return -optimize.linprog(-values, costs[None], [budget], bounds=(0, 1)).fun


@pytest.mark.parametrize("rule", ["first_price", "second_price"])
def test_regret_is_against_the_bids_that_were_met(rule, tmp_path):
    values = np.c_[VALUES[:, 0], np.random.default_rng(3).integers(1, 12, 400)]
    env = market_of([Bidder(PACED, 500)], values, rule=rule, bids=range(40))
    named, job = {"paced": PACED, "linear": policies.linear_bid(0.3)}, (200, [150], 3)
    results = cb.sweep(env, named, *job, out=tmp_path, batch_size=2, progress=False)
    assert cb.load(tmp_path).identical(results)
    for name, policy in named.items():
        trials, own = cb.run_trials(env, policy, *job, trace=True), results.sel(policy=name)
        np.testing.assert_array_equal(own.rival_reward, trials.rivals.reward)
        np.testing.assert_array_equal(own.liquid_welfare, trials.liquid_welfare)
        worth = values[trials.trace.context[0, 2], 0]
        prices = np.asarray(trials.trace.recorded["rival_bid"][0, 2, :, 0])
        ties = jax.vmap(lambda t: cb.Draws.for_trial(0, 2).at(t).uniform("ties"))(np.arange(200))
        least = prices + np.asarray(ties >= 0.5)
        best = knapsack(worth, least if rule == "first_price" else prices, 150)
        assert own.regret[0, 2].item() + trials.reward[0, 2].item() == pytest.approx(best, 1e-4)
        if rule == "first_price":
            bids = np.floor(np.arange(0, 1, 1e-5)[:, None] * worth)
            fits = (bids * (bids >= least)).sum(axis=1) <= 150
            assert own.multiplier_value[0, 2].item() == pytest.approx(
                ((bids >= least) @ worth)[fits].max()
            )
    assert ("multiplier_value" in results) == (rule == "first_price")
    assert cb.summary(results).revenue.tolist() == pytest.approx(
        results.revenue.mean("trial").values[:, 0]
    )
    spending, prices = cb.plots.bidders(results, policy="paced")
    ends = [line.get_ydata()[-1] for line in spending.lines]
    assert ends == pytest.approx([results[x][0].mean().item() for x in ("spent", "rival_spent")])
    pyplot.close("all")
    same = market_of([Bidder(PACED, 500.0)], values, rule=rule, bids=range(40))
    assert cb.sweep(same, named, *job, out=tmp_path, progress=False).reward.equals(results.reward)
    with pytest.raises(ValueError, match=r"rivals\[0\].budget"):
        other = market_of([Bidder(PACED, 501)], values, rule=rule, bids=range(40))
        cb.sweep(other, named, *job, out=tmp_path)


def sample_sweep(out, n_trials):
    """The rival always bids 4, so a bid of 5 wins a value of 10."""
    env = cb.envs.market(
        [[10, 4]], [Bidder(policies.linear_bid(1), 99)], bids=[4, 5], rule="first_price"
    )
    space = cb.space(policies.linear_bid, multiplier=(0.5, 0.6))
    return cb.sweep(
        env, {"bid": cb.tune(space, n_trials=256)}, 6, [10], n_trials, out=out, progress=False
    )


@pytest.mark.parametrize("n_trials", [2, 3])
@pytest.mark.thorough(n_trials=[3])
def test_a_stored_market_with_a_search_opens_and_extends(n_trials, tmp_path, on_cpu):
    folder = shutil.copytree(Path(__file__).parent / "samples/format-6-market", tmp_path / "copy")
    results = cb.load(folder) if n_trials == 2 else sample_sweep(folder, 3)
    assert results.reward.values.ravel().tolist() == [20] * n_trials
    assert (results.rival_spent == 16).all() and (results.revenue == 26).all()
    assert (results.regret > -1e-3).all() and 0.5 <= results.multiplier.item() <= 0.6


@pytest.mark.thorough
def test_a_study_mixes_markets_with_other_worlds(tmp_path):
    capped = Bidder(policies.auto(), 90, [cb.at_most("cost", 0.1, per="reward")])
    envs = {
        "fixed": cb.envs.auctions(*VALUES.T[:2], bids=range(13), order="shuffled"),
        "four": paced_market(),
        "three": market_of([Bidder(PACED, 90), capped]),
    }
    named = {
        "paced": PACED,
        "linear": cb.tune(cb.grid(policies.linear_bid, multiplier=[0, 0.4, 9])),
    }
    job = {"horizons": [100], "budgets": {"B": 80}, "n_trials": 4, "periods": 2, "progress": False}
    results = cb.study(envs, named, regret="hindsight", out=tmp_path, **job)
    assert results.rival_spent.count("rival").max(["policy", "trial"]).values.ravel().tolist() == [
        0,
        3,
        2,
    ]
    assert (results.regret > -1e-3).all() and cb.load(tmp_path).identical(results)
    assert (results.rival_violation.sel(env="three", rival=0) == 0).all()
    assert len(cb.plots.bidders(results, policy="paced", env="three")[0].lines) == 3
    for env in envs:
        cb.plots.frontier(results, env=env), cb.plots.regret(results, env=env)
    pyplot.close("all")


@pytest.mark.thorough
def test_a_gpus_engines_play_the_same_market(as_gpu, engine):
    env, linear = market_of([Bidder(policies.linear_bid(0.5), 40)] * 3), policies.linear_bid(0.4)
    results = cb.sweep(env, {"linear": linear}, 30, [40], 3, progress=False)
    quick = cb.sweep(env, {"linear": linear}, 30, [40], 3, progress=False, regret=False)
    game, totals = cb.simulator(env, 30, 40), 0
    seen, state = game.reset(trial=2)
    for _ in range(30):
        arm = linear.decide(game.problem, None, seen, state.draws).arm
        seen, state, _, _, row = game.step(state, arm)
        totals = row.recorded
    for found in results, quick:
        assert found.rival_reward[0, 0, 2].values == pytest.approx(totals["rival_reward"])
