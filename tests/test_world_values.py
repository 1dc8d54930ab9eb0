"""The benchmarks of worlds that change, and the policy that plans on them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbwk_jax as cb
from cbwk_jax import envs, oracles, policies
from cbwk_jax.types import Environment, Spec
from experiments.quality import airline
from tests.helpers import arms
from tests.worlds import T, World, X, highs_value

BUDGETS = [[3, 4], [8, 12], [25, 25]]
CARRIED = {"periods": 7, "carry_over": True}


@pytest.mark.parametrize(
    ("world", "engine"),
    [
        (World(masked=True, rules={"periods": 7}), "auto"),
        (World(order="given", starts=(0, 25), masked=True, rules={"periods": 4}), "scan"),
        pytest.param(
            World(by_round=True, starts=(0, 25), masked=True, cost_delay=2, rules=CARRIED),
            "auto",
            marks=pytest.mark.thorough,
        ),
        (World(order="shuffled", starts=(0, 20, 45), noise=0, rules={"stop": "skip"}), "auto"),
    ],
)
def test_the_fluid_value_matches_highs(world, engine):
    for own in (world, replace(world, seed=1)):
        found = cb.fluid_value(own.env, T, BUDGETS, engine=engine, **own.rules)[:, 0]
        np.testing.assert_allclose(
            found, [highs_value(own, b, own.chances()) for b in BUDGETS], 1e-4
        )


@pytest.mark.parametrize("rules", [{}, CARRIED | {"stop": "skip"}])
def test_the_hindsight_value_matches_highs_on_each_trials_contexts(rules):
    world = World(starts=(0, 25), masked=True, noise=0, rules=rules)
    found = cb.hindsight_value(world.env, T, BUDGETS, 3, 5, first_trial=9, **rules)
    for trial in range(3):
        rows = cb.Draws.for_trial(5, 9 + trial).at(np.arange(T)).integers("context", X)
        expected = [highs_value(world, b, np.eye(X)[rows]) for b in BUDGETS]
        np.testing.assert_allclose(found[:, trial], expected, 1e-4)


def one_arm(reward, **options):
    return envs.table(None, [[reward]], [[[1.0]]], **options)


def test_without_a_null_arm_the_benchmark_picks_its_stopping_round():
    """One share of all rounds would give 22 both times."""
    rich, poor = one_arm(1.0), one_arm(0.1)
    values = [
        cb.fluid_value(envs.phases(x, [0, 50]), 100, [40]) for x in ([rich, poor], [poor, rich])
    ]
    np.testing.assert_allclose(np.ravel(values), [40, 22], 1e-4)


def test_skipping_lets_no_policy_keep_only_the_cheap_draws():
    noisy = arms([0.3, 0.6, 0.9], [0.1, 0.3, 0.9], noise=0.3)
    coins = arms([0.3, 0.6, 0.9], [0.1, 0.3, 0.9], noise="bernoulli")
    for env in (noisy, coins):
        trials = cb.run_trials(env, policies.fixed(1), 2000, [45], 256, stop="skip", trace=True)
        assert trials.reward.mean() == pytest.approx(45 / 0.3 * 0.6, abs=1.5)
        assert trials.spent.max() <= 45 and cb.invariants.check(trials)
        for value in (cb.fluid_value, cb.hindsight_value):
            assert value(env, 2000, [45], stop="skip") == pytest.approx(135, 1e-4)


def test_periods_that_each_spend_all_they_have_add_up_to_no_more_than_the_budget():
    env, budgets = arms([1.0], [0.01], noise=1), np.linspace(1, 2, 50, dtype=np.float32)
    spent = cb.run_trials(env, policies.fixed(0), 700, budgets, 16, stop="skip", periods=7).spent
    assert (spent.max(axis=(1, 2)) <= budgets).all() and (budgets == spent[..., 0].T).any()


@cb.component
class Gambler(cb.types.Policy):
    """It takes arm 2 when that fits, and else the arm that it is given."""

    waiting: int

    def init(self, problem, draws):
        return None

    def decide(self, problem, state, observation, draws):
        arm = jnp.where(observation.remaining[0] > 0.5, 2, self.waiting)
        return cb.types.Decision(arm, 0.0, jnp.zeros(1), 1.0)

    def update(self, *round):
        return None


@pytest.mark.parametrize("waiting", [0, 1])
def test_a_forgiven_overdraft_cannot_be_repeated_to_make_budget(waiting):
    env = arms([0.0, 0.0, 1.0], [0.0, -0.01, 0.5], noise=[0, 0.3])
    trials = cb.run_trials(env, Gambler(waiting), 2000, [5], 256, stop="skip", trace=True)
    bound = cb.fluid_value(env, 2000, [5], stop="skip").item() if waiting else 5 / 0.5
    assert 0.7 * bound < trials.reward.mean() < 1.05 * bound and cb.invariants.check(trials)


def test_a_free_arm_goes_on_earning_once_the_budget_is_gone():
    env = arms([0.5, 0.0, 1.0], [0.0, 0.0, 0.5], noise=[0, 0.3])
    trials = cb.run_trials(env, Gambler(0), 2000, [5], 256, stop="skip", trace=True)
    assert trials.rounds.min() >= 1999


@pytest.mark.parametrize("engine", ["auto", "scan"])
@pytest.mark.thorough(engine=["scan"])
def test_no_benchmark_spends_income_before_it_comes(engine, tmp_path):
    spend, earn = arms([1, 0], [1, 0]), arms([0, 0], [-1, -1])
    late, early = (envs.phases(x, [0, 500]) for x in ([spend, earn], [earn, spend]))
    for value in (cb.fluid_value, cb.hindsight_value)[: 1 + (engine == "auto")]:
        with pytest.raises(ValueError, match="before it has come"):
            value(late, 1000, [10], engine=engine)
        for env, budget in [(early, 10), (late, 500)]:
            assert value(env, 1000, [budget], engine=engine) == pytest.approx(500, 1e-4)
    if engine == "auto":
        assert cb.fluid_value(late, 1000, [10], stop="never") == pytest.approx(500, 1e-4)
        assert np.isnan(jax.jit(lambda env: cb.fluid_value(env, 1000, [10]))(late))
        with pytest.raises(ValueError, match="regret=False"):
            cb.sweep(late, {"a": policies.fixed(0)}, 1000, [10], out=tmp_path / "a")
        assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("rules", [{}, {"periods": 3, "carry_over": True, "stop": "skip"}])
def test_regret_in_a_changing_world_follows_the_benchmarks_own_path(rules):
    env = envs.phases([arms([0.9], [0.1]), arms([0.1], [0.1])], starts=[0, 500])
    results = cb.sweep(env, {"a": policies.fixed(0)}, 1000, [1000], 2, progress=False, **rules)
    np.testing.assert_allclose(results.curve_regret, 0, atol=0.02)
    np.testing.assert_allclose(cb.plots.regret(results).lines[0].get_ydata(), 0, atol=0.02)


@pytest.mark.thorough
def test_the_benchmarks_path_waits_for_the_richer_rounds():
    env = envs.table(None, [[0.1]] * 50 + [[0.9]] * 50, np.ones((100, 1, 1)), order="given")
    results = cb.sweep(env, {"a": policies.fixed(0)}, 100, [50], stop="skip", progress=False)
    path = (results.curve_regret + results.curve_reward).squeeze()
    np.testing.assert_allclose(path, 0.9 * np.arange(-49, 51).clip(0), atol=1e-3)


def test_a_program_past_the_limit_is_refused():
    coin = envs.table(None, [[1.0]], [[[0.5]]], noise=[0, "bernoulli"])
    with pytest.raises(ValueError, match="periods times resources, got 999"):
        cb.hindsight_value(coin, 999, [1], periods=999, carry_over=True)
    assert cb.fluid_value(coin, 999, [1], periods=999, carry_over=True) == pytest.approx(2, 1e-4)


@cb.component
class Own(Environment):
    """Row 0 earns 1 and row 1 earns 0.1. Its fields have names that new features also use."""

    pick: object = cb.static()
    available: float
    demand: float
    spec = Spec(np.array([[0.0, 1], [0, 1]]), 1, 1)

    def context(self, instance, draws):
        return self.pick(draws)

    def features(self, instance, context):
        return jnp.ones((1, 1))

    def mean(self, instance, context, arm):
        return jnp.stack([jnp.where(context == 0, self.available, self.demand), 1.0])

    def support(self, instance):
        return jnp.arange(2), jnp.full(2, 0.5)


@pytest.mark.thorough
def test_a_users_world_that_follows_the_round_is_valued_rightly_or_refused():
    def value(pick):
        return cb.fluid_value(Own(pick, 1.0, 0.1), 100, [40]).item()

    def by_jax(draws):
        return jax.random.randint(jax.random.fold_in(jax.random.key(0), draws.round), (), 0, 2)

    def in_a_loop(draws):
        return jax.lax.fori_loop(0, 2, lambda _, x: x ^ draws.integers("row", 2) + x, 0) % 2

    assert value(lambda draws: (draws.round >= 50).astype(int)) == pytest.approx(40, 1e-4)
    assert value(by_jax) == pytest.approx(22, 1e-4)
    assert value(in_a_loop) == pytest.approx(22, 1e-4)
    with pytest.raises(ValueError, match="depend on the round as well as on chance"):
        value(lambda draws: (draws.uniform("row") < draws.round / 100).astype(int))


def test_a_forecast_saves_for_the_demand_to_come():
    weights = np.repeat([[1, 0], [0.5, 0.5]], 50, axis=0)
    env = envs.table(None, [[1.0], [3.0]], np.ones((2, 1, 1)), weights=weights, null_arm=True)
    planner = policies.resolving(oracles.exact(), forecast=env, every=10)
    reward = cb.run_trials(env, planner, 100, [25], 64, stop="skip").reward.mean()
    assert 0.93 * 75 < reward < 75


@pytest.mark.thorough
def test_the_airline_figures(shared):
    for name in ("rm_200_4_1.0_4.0", "rm_200_4_1.2_8.0"):
        env, horizon, seats = airline.network(shared / "airline" / f"{name}.txt")
        bound, revenue, *_ = airline.PUBLISHED[name]
        assert cb.fluid_value(env, horizon, [seats], stop="skip") == pytest.approx(bound, 5e-4)
        bids = policies.resolving(oracles.exact(), forecast=env, every=40, bid_prices=True)
        earned = cb.run_trials(env, bids, horizon, [seats], 128, stop="skip").reward.mean()
        assert earned == pytest.approx(revenue, 0.025)
