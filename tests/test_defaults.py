"""With nothing set, every arm is tried, and neither units nor an outlier move the result."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import cbwk_jax as cb
from cbwk_jax import envs, oracles, policies
from cbwk_jax.cli.options import ORACLES, POLICIES
from cbwk_jax.types import Environment, QueueLaw, Spec
from tests.helpers import TEXTBOOK, arms

RIDGE = oracles.ridge()
PLAYERS = {name: getattr(policies, name)(RIDGE) for name in POLICIES if name != "auto"}
PLAYERS |= {name: policies.aupd(getattr(oracles, name)()) for name in ORACLES if name != "ridge"}
PLAYERS |= {
    "auto": policies.auto(),
    "two_stage": policies.square_cbwk(RIDGE, two_stage=3),
    "start": policies.mirror_descent(RIDGE, start=0, as_published=True),
    "memory": policies.aupd(oracles.ridge(memory=300)),
    "in_unit_ranges": policies.in_unit_ranges(policies.aupd(RIDGE, units="raw")),
}
SELDOM = np.where(np.arange(100) == 3, 1e-3, 1.0)


def mixed(reward=1.0, cost=1.0, features=1.0, cell=None, weights=None):
    """Five arms that mix four features. A `cell` names an array, and a factor on one entry."""
    x = np.random.default_rng(0).dirichlet([0.3] * 4, (100, 5))
    arrays = {
        "features": features * x,
        "rewards": reward * x @ [0.1, 0.9, 0.5, 0.7],
        "costs": cost * x @ [[0.1], [0.9], [0.2], [0.8]],
    }
    if cell:
        arrays[cell[0]][3, 2:3].flat[0] = cell[1]
    weights = np.ones(100) if weights is None else weights
    return envs.table(**arrays, noise=[0.1 * reward, 0.1 * cost], null_arm=True, weights=weights)


def share(env, policy, budget=100):
    earned = cb.run_trials(env, policy, 1000, [budget], 32).reward.mean()
    return earned.item() / cb.fluid_value(env, 1000, [budget]).item()


@pytest.mark.thorough(name=["aupd"], oracle=set(ORACLES) - {"ridge"})
@pytest.mark.parametrize("name", ["aupd", "paced"])
@pytest.mark.parametrize("oracle", ORACLES)
@pytest.mark.thorough(oracle=set(ORACLES) - {"ridge", "arm_mean", "bayes"})
def test_every_oracle_leads_a_policy_to_the_best_arm_in_either_order(oracle, name):
    policy = getattr(policies, name)(getattr(oracles, oracle)())
    for rewards in ([0.5, 0.7, 0.9], [0.9, 0.7, 0.5]):
        trials = cb.run_trials(arms(rewards, [0.1] * 3, noise=0.1), policy, 2000, [2000], 32)
        assert trials.reward.mean() > 0.95 * 1800


def test_ridge_tries_an_arm_that_only_an_indicator_tells_apart():
    context = np.random.default_rng(0).normal(size=(50, 1, 6)).repeat(3, axis=1)
    features = np.dstack([np.tile(np.eye(3), (50, 1, 1)), context])
    env = envs.table(features, np.tile([0.7, 0.8, 0.9], (50, 1)), np.ones((50, 3, 1)), noise=0.1)
    assert cb.run_trials(env, PLAYERS["paced"], 2000, [9000], 32).reward.mean() > 0.97 * 1800


@pytest.mark.parametrize("name", ["aupd", "paced"])
@pytest.mark.thorough
def test_that_costs_ridge_under_2_percent_on_a_linear_world(name):
    job = 2000, [45, 300, 600], 256
    ours, textbook = (
        cb.run_trials(envs.linear(null_arm=True), getattr(policies, name)(own), *job).reward
        for own in (RIDGE, oracles.ridge(**TEXTBOOK))
    )
    assert (ours.mean(axis=1) > 0.98 * textbook.mean(axis=1)).all()


UNLIKE = {"auto", "in_unit_ranges", "pgd_adaptive", "square_cbwk", "lagrange_cbwlc", "logistic"}


@pytest.mark.parametrize("name", PLAYERS)
@pytest.mark.thorough(name=set(PLAYERS) - {"aupd", "auto"})
def test_no_unit_and_no_single_cell_moves_the_share_of_the_fluid_value(name):
    policy = PLAYERS[name]
    plain = share(mixed(), policy)
    for factor in (1e-6, 1e6):
        assert share(mixed(reward=factor), policy) == pytest.approx(plain, abs=0.005)
        assert share(mixed(cost=factor), policy, 100 * factor) == pytest.approx(plain, abs=0.005)
        assert share(mixed(features=factor), policy) == pytest.approx(plain, abs=0.005)
    each = mixed(features=np.array([1e-6, 1, 1e6, 3]))
    assert share(each, policy) == pytest.approx(plain, abs=0.005)
    rare = share(mixed(weights=SELDOM), policy)
    for cell in [("costs", 1.3), ("costs", 100), ("rewards", 100), ("features", 1e7)]:
        assert share(mixed(cell=cell, weights=SELDOM), policy) > 0.97 * rare
    assert share(mixed(cell=("features", 1e4)), policy) > 0.97 * plain


@pytest.mark.parametrize("name", ["auto", "paced"])
@pytest.mark.thorough(name=["auto"])
def test_one_outlying_cell_does_not_wipe_out_its_column(name):
    x = np.random.default_rng(0).uniform(size=2000)
    frame = pd.DataFrame({"size": 1000 * x, "a": x, "b": 1 - x, "a|cost": 0.1, "b|cost": 0.1})
    for size in (500, 1e5, 1e7):
        frame.loc[5, "size"] = size
        env = envs.from_frame(
            frame, arms=["a", "b"], features="size", noise=0.1, shared_context=True
        )
        reward = cb.run_trials(env, PLAYERS[name], 2000, [2000], 32).reward.mean()
        assert reward > 0.99 * 2000 * np.maximum(x, 1 - x).mean()


def test_only_a_few_rows_beyond_a_gap_are_outliers():
    def scale(costs, **options):
        costs = np.reshape(costs, (len(costs), -1, 1))
        return envs.table(None, np.ones(costs.shape[:2]), costs, **options).spec.scales[1]

    usual = np.linspace(0, 2, 99)
    assert scale([*usual, 200]) == pytest.approx(2) == scale([*usual, -200])
    assert scale([*usual, 2.4]) == pytest.approx(2.4)
    assert scale([*usual, 200], cost_range=(0, 300)) == 300
    assert scale(1.5 ** np.arange(40.0)) == pytest.approx(1.5**39)  # a long tail
    assert scale([0] * 99 + [5]) == 5  # a rare event
    assert scale([[0.01] * 99 + [25]] * 100) == 25  # an arm that is always expensive
    assert scale([1, 200], weights=[1, 1e-3]) == pytest.approx(1)


def test_results_record_the_scales():
    env = envs.table([[0.0, 4000]], [[30.0]], [[[0.5, 2]]])
    trials = cb.run_trials(env, policies.fixed(0), 5, [9])
    results = cb.sweep(env, {"a": policies.fixed(0)}, 5, [9], regret=False, progress=False)
    assert trials.scales.tolist() == [30, 0.5, 2] == [results.reward_scale, *results.cost_scale]
    assert trials.feature_scales.tolist() == [1, 4000] and results.feature_scales == "[1.0, 4000.0]"


TWO = envs.table(None, [[30.0]], [[[4.0, 0.5]]])
EXACT, JOB = oracles.exact(), {"horizon": 100, "budgets": [[100, 25]], "stop": "never"}


def test_the_queue_is_in_the_users_units_and_the_prices_are_the_scaled_rules():
    """Scaled, the budgets are 25 and 50, the gains 1 and ½, and V is 2.5."""
    trials = cb.run_trials(TWO, policies.aupd(EXACT), **JOB, trace=True)
    np.testing.assert_allclose(trials.curve.queue[0, 0, 0], [4 - 1, (0.5 - 0.25) / 2])
    np.testing.assert_allclose(
        trials.curve.prices[0, 0, 0], [0.75 / 2.5 * 30 / 4, 0.125 / 2.5 * 60]
    )
    assert "queue_recursion" in cb.invariants.check(trials)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("pgd_adaptive", {"step": 0.02, "margin": 0.1, "threshold": 30}),
        ("square_cbwk", {"gamma": 0.5, "step": 0.1, "z": 3}),
        ("mirror_descent", {"step": 0.02, "start": [1, 2]}),
    ],
)
def test_arguments_that_are_given_stay_in_the_users_units(name, given):
    env = replace(TWO, spec=replace(TWO.spec, null_arm=True))
    scaled, raw = (
        cb.run_trials(env, getattr(policies, name)(EXACT, **given, units=units), **JOB).curve
        for units in ("ranges", "raw")
    )
    assert raw.prices.max() > 0
    np.testing.assert_allclose(scaled.prices, raw.prices, rtol=1e-6)


@cb.component
class OwnAupd(policies.Pacing):
    def init(self, problem):
        return jnp.zeros_like(problem.budgets)

    def prices(self, problem, state):
        return state / (problem.rate * problem.horizon**0.5)

    def update(self, problem, state, observation, decision, feedback):
        return jnp.maximum(state + decision.cost_estimate - problem.rate, 0)

    def queue(self, problem, state):
        return state

    def queue_law(self, problem):
        return QueueLaw(jnp.ones_like(problem.rate), problem.rate, jnp.zeros(()))


@cb.component
class Threshold(policies.Selection):
    def choose(self, problem, observation, scores, estimate, draws):
        return jnp.where(estimate.upper[0].max() <= 1.251, scores.argmax(), -1), 1.0


@pytest.mark.parametrize("units", ["ranges", "raw"])
@pytest.mark.thorough(units=["raw"])
def test_a_users_copy_of_aupd_plays_as_ours_in_either_units(units):
    selection = Threshold() if units == "ranges" else None
    own = policies.compose(RIDGE, OwnAupd(), selection=selection, units=units)
    env, job = mixed(reward=40, cost=0.1), (200, [2], 8)
    ours, theirs = (
        cb.run_trials(env, x, *job, trace=True) for x in (policies.aupd(RIDGE, units=units), own)
    )
    assert "queue_recursion" in cb.invariants.check(theirs)
    assert np.isclose(ours.curve.queue, theirs.curve.queue, 1e-3, 1e-5).mean() > 0.9


@cb.component
class OwnWorld(Environment):
    """Arm 0 earns x and arm 1 earns 1 − x. The features are in some `unit`."""

    unit: float
    spec = Spec(np.array([[0.0, 1], [0, 1]]), 2, 2, shared_context=True)

    def context(self, instance, draws):
        return draws.uniform("x")

    def features(self, instance, context):
        return jnp.tile(self.unit * jnp.stack([1, context]), (2, 1))

    def mean(self, instance, context, arm):
        return jnp.stack([jnp.where(arm == 0, context, 1 - context), 0.1])


@pytest.mark.parametrize("name", ["aupd", "auto"])
@pytest.mark.thorough(name=["auto"])
def test_the_features_of_a_users_world_are_scaled_too(name):
    for unit in (1e-6, 1.0, 1e6):
        assert cb.run_trials(OwnWorld(unit), PLAYERS[name], 1000, [999], 16).reward.mean() > 735


@pytest.mark.parametrize("name", ["auto", "paced"])
@pytest.mark.thorough
def test_prices_stay_finite_in_a_debt_that_lasts(name):
    env = arms([0.9, 0.5], [0.3, 0.1], noise=0.1, null_arm=True)
    trials = cb.run_trials(env, PLAYERS[name], 4000, [1e-3, 1e-20], 32, stop="never")
    assert trials.finite.all() and trials.spent.mean() < 1


def test_a_memory_that_the_oracle_would_ignore_is_refused():
    for parts in ({"oracle": oracles.logistic()}, {"cost_oracle": oracles.arm_mean()}):
        with pytest.raises(ValueError, match="an oracle that does not forget"):
            policies.auto(**parts, memory=50)
    assert policies.auto(cost_oracle=EXACT, memory=50).memory == 50


def test_very_many_features_need_no_square_matrix():
    features = np.random.default_rng(0).random((3, 2, 50_000))
    start = envs.table(features, np.ones((3, 2)), np.ones((3, 2, 1))).spec.scaling.start
    assert np.ptp(features @ start) < 0.05 and (features @ start).min() > 0.5
