"""Default learners are told nothing of the best mean, and keep learning from noise and refusals."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbwk_jax as cb
from cbwk_jax import oracles, policies
from cbwk_jax.cli.options import POLICIES
from cbwk_jax.types import Estimate, Observation, OracleWrapper, PolicyWrapper, Task
from tests.helpers import TEXTBOOK, arms, teach

RIDGE, FALLING = oracles.ridge(), [0.7, 0.6, 0.5, 0.4, 0.3]


def named(name):
    return policies.auto() if name == "auto" else getattr(policies, name)(RIDGE)


def regrets(policy, rewards, horizon=8000, **options):
    env = arms(rewards, [0.5] * 5, noise=[1, 0], null_arm=True, **options)
    return 0.7 * horizon - np.asarray(
        cb.run_trials(env, policy, horizon, [0.6 * horizon], 256).reward
    )


def test_the_default_range_does_not_tell_the_proved_form_the_best_mean():
    policy = policies.aupd(oracles.ridge(radius=oracles.self_normalised(noise=1, norm=1.2)))
    given = regrets(policy, FALLING, reward_range=(0, 1)).mean()
    for order in (FALLING, FALLING[::-1]):
        assert regrets(policy, order).mean() == pytest.approx(given, rel=0.1)


@pytest.mark.thorough(name=set(POLICIES) - {"aupd"})
@pytest.mark.parametrize("name", POLICIES)
def test_regret_does_not_hang_on_the_order_of_the_arms(name):
    first, second = (regrets(named(name), order) for order in (FALLING, FALLING[::-1]))
    error = np.hypot(first.std(), second.std()) / 16
    assert abs(first.mean() - second.mean()) < 0.25 * min(first.mean(), second.mean()) + 3 * error


@pytest.mark.parametrize(
    ("options", "ranges"),
    [
        ({}, [[0, 1], [-1.5, 1]]),
        ({"noise": [1, 0.5]}, [[0, 2.8], [-2, 1]]),
        ({"noise": ["bernoulli", 0.1], "cost_range": (-1, 1)}, [[0, 1], [-1, 1]]),
    ],
)
def test_a_default_range_has_headroom_and_keeps_its_scale(options, ranges):
    spec = arms([0.8, 0.2], [1, -1], **options).spec
    np.testing.assert_allclose(spec.ranges, ranges, 1e-6)
    np.testing.assert_allclose(spec.scales, [1 if "cost_range" in options else 0.8, 2], 1e-6)


def test_a_record_of_outcomes_keeps_their_range():
    assert (
        cb.envs.table(None, [[0.5], [1]], np.ones((2, 1, 1))).spec.ranges.tolist() == [[0, 1]] * 2
    )


@cb.component
class Looks(PolicyWrapper):
    def recorded(self, problem, state):
        return {"knows_costs": float(problem.spec.arm_costs is not None)}


def test_a_policy_is_not_shown_the_arms_true_costs():
    trials = cb.run_trials(arms([1], [1]), Looks(policies.fixed(0)), 2, [9], engine="scan")
    assert not trials.curve.recorded["knows_costs"].any()


def test_default_ridge_has_sublinear_regret_under_much_noise():
    short, long = (regrets(named("aupd"), [0.3, 0.5, 0.7, 0.4, 0.6], t) for t in (2000, 8000))
    assert math.log(long.mean() / short.mean(), 4) < 0.5 and long.mean() < 200


def test_ridges_radius_follows_its_errors_unless_beta_is_given():
    y = np.random.default_rng(0).normal(0, 20, (60, 2))
    before = np.cumsum(np.append(0, y[:-1, 0])) / np.arange(1, 61)
    variance = np.mean((y[:, 0] - before) ** 2 / (1 + 1 / np.arange(1, 61)))
    for beta, radius in [(None, np.sqrt(variance * np.log(61))), (0.3, 0.3 * 40)]:
        oracle = oracles.ridge(beta=beta, prior=0.5)
        found = teach(oracle, np.ones((60, 1)), y, [[1]], ranges=(-20, 20))
        widths = (found.upper - found.mean).ravel()
        np.testing.assert_allclose(widths, np.array([radius, 0.3 * 40]) / 61**0.5, 1e-3)


@pytest.mark.thorough(name=["mirror_descent", "thompson", "pid", "resolving"])
@pytest.mark.parametrize("name", ["aupd", "pgd", "mirror_descent", "thompson", "pid", "resolving"])
def test_a_refused_round_turns_a_policy_to_the_arms_that_fit(name):
    env = arms([0.9, 0.5, 0], [0.8, 0.3, -0.5], noise=0.1)
    trials = cb.run_trials(env, named(name), 1000, [5], 64, stop="skip", trace=True)
    cb.invariants.check(trials)
    assert trials.reward.mean() > (295 if name in ("aupd", "pgd") else 270)


def test_an_arm_that_never_fits_is_asked_for_seldom_but_by_the_textbook_for_good():
    env = arms([0.9, 0.5], [30, 0], reward_range=(0, 1))
    textbook = policies.aupd(oracles.ridge(**TEXTBOOK), units="raw")
    paid = [cb.run_trials(env, x, 1000, [0], stop="skip").rounds for x in (named("aupd"), textbook)]
    assert paid[0].item() >= 985 and paid[1].item() == 0


@pytest.mark.parametrize("name", ["aupd", "auto", "resolving"])
@pytest.mark.thorough(name=["resolving"])
def test_a_tie_with_the_null_arm_spends_nothing(name):
    env, exact = arms([0, 0], [1, 1], null_arm=True), oracles.exact()
    policy = policies.auto(oracle=exact) if name == "auto" else getattr(policies, name)(exact)
    assert not cb.run_trials(env, policy, 500, [400], 8).spent.any()


def test_the_textbook_gives_a_tie_to_the_first_arm():
    env, policy = arms([0, 0], [1, 1], null_arm=True), policies.aupd(oracles.exact(), units="raw")
    assert cb.run_trials(env, policy, 20, [1e9]).pulls.ravel().tolist() == [20, 0, 0]


@cb.component
class Interval(OracleWrapper):
    """A decision on it reports the reward's lower bound, and as the cost's, the upper one."""

    def predict(self, task, state, observation):
        own = self.oracle.predict(task, state, observation)
        return Estimate(own.mean, own.upper[::-1], own.lower)


@pytest.mark.parametrize("noise", [0.1, 0.3, 1])
def test_bayes_covers_nine_in_ten_means_at_any_noise(noise):
    env, policy = (
        cb.envs.linear(noise=noise, null_arm=True),
        policies.uniform(Interval(oracles.bayes())),
    )
    trace = cb.run_trials(env, policy, 1000, [1e6], 128, trace=True).trace
    late = jax.tree.map(lambda x: np.asarray(x)[0, :, 500:], trace)
    is_inside = (late.reward_estimate <= late.reward_mean) & (
        late.reward_mean <= late.cost_estimate[..., 0]
    )
    assert 0.87 <= is_inside[late.action < 10].mean() <= 0.93


def test_without_products_bayes_fits_a_line():
    task = Task(jnp.array([[0.0, 1.0]]), 3, 8, 1, shared_context=True)
    for products, sizes in [(True, [8, 44]), (False, [8])]:
        oracle = oracles.bayes(prior=0, products=products)
        state = jax.eval_shape(oracle.init, task, None)
        assert [x.shape[-1] for x in state.fits.means] == sizes
        seen = Observation(jnp.ones((3, 8)), 0, None)
        assert jax.eval_shape(oracle.predict, task, state, seen).mean.shape == (1, 3)


def assert_meets_cheaply(env, horizon, floor, resource):
    goal = {"constraints": [cb.at_least("reward", floor)], "minimize": resource}
    trials = cb.run_trials(env, policies.auto(), horizon, [math.inf], 16, **goal)
    assert trials.met.item() == 1
    assert trials.spent.mean() < 1.3 * cb.fluid_value(env, horizon, [math.inf], **goal).item()


def test_auto_leaves_the_null_arm_to_meet_a_floor_with_late_outcomes():
    env = arms([0.4, 0.6, 0.9], [0.3, 0.5, 1], noise=0.05, null_arm=True, resource_names=["usd"])
    assert_meets_cheaply(cb.envs.delayed(env, reward=1, cost=1), 500, 0.3, "usd")


@pytest.mark.thorough(horizon=[2000])
@pytest.mark.parametrize("horizon", [600, 2000])
def test_auto_bids_to_meet_a_floor(horizon):
    random = np.random.default_rng(0)
    market = random.uniform(size=2000), random.integers(1, 30, 2000)
    env = cb.envs.auctions(*market, bids=range(31), order="random")
    assert_meets_cheaply(env, horizon, 0.2, "cost")


def test_a_budget_of_0_that_would_hide_the_free_arms_is_refused():
    env = arms([0.9, 0.2], [1, 0])
    with pytest.raises(ValueError, match='Pass stop="skip"'):
        cb.run_trials(env, policies.auto(), 500, [9, 0])
    with pytest.raises(ValueError, match='Pass stop="skip"'):
        cb.sweep(env, {"aupd": named("aupd")}, 500, [0], 2, stop="paper")
    assert cb.run_trials(env, policies.fixed(1), 500, [0]).reward.item() == pytest.approx(100)
    assert cb.run_trials(arms([0.9, 0.2], [1, 1]), named("aupd"), 500, [0]).reward.item() == 0
