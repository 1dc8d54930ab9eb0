"""Benchmarks and baselines under wrappers, phases and caps; and what a paper takes from them."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import cbwk_jax as cb
from cbwk_jax import policies
from cbwk_jax.cli import dispatch
from cbwk_jax.types import EnvironmentWrapper, PolicyWrapper
from tests.helpers import arms

FIRST, QUIET = policies.fixed(0), {"progress": False}
COIN = cb.envs.table(None, [[1.0], [0.0]], np.ones((2, 1, 1)))  # its context is the reward


@cb.component
class Halved(EnvironmentWrapper):
    def mean(self, instance, context, arm):
        return self.env.mean(instance, context, arm) * jnp.array([0.5, 1])


@cb.component
class WithoutFirst(EnvironmentWrapper):
    def available_arms(self, instance, context):
        return jnp.arange(2) > 0


@cb.component
class FirstRow(EnvironmentWrapper):
    def context(self, instance, draws):
        return jnp.int32(0)

    def support(self, instance):
        return jnp.zeros(1, jnp.int32), jnp.ones(1)


def switching(first, second, costs=(1, 1)):
    return cb.envs.phases([arms(x, costs, null_arm=True) for x in (first, second)], [0, 500])


def test_benchmarks_follow_a_wrappers_mean():
    env = arms([0.9, 0.2], [0.5, 0.5])
    results = cb.sweep(Halved(env.spec, env), {"first": FIRST}, 100, [50], 2, **QUIET)
    np.testing.assert_allclose(results.fluid_value, 45, 1e-4)
    np.testing.assert_allclose(results.regret, 0, atol=0.01)
    env = switching([1, 0], [0, 0.9])
    assert cb.fluid_value(Halved(env.spec, env), 1000, [600]).item() == pytest.approx(295, 1e-4)


def test_benchmarks_follow_a_wrappers_arms_and_contexts():
    env = arms([0.9, 0.2], [0.5, 0.5])
    masked = WithoutFirst(replace(env.spec, restricts_arms=True), env)
    assert cb.fluid_value(masked, 100, [50]).item() == pytest.approx(20, 1e-4)
    assert cb.fluid_value(FirstRow(COIN.spec, COIN), 100, [999]).item() == pytest.approx(100, 1e-4)


@cb.component
class Replans(PolicyWrapper):
    def replan(self, problem, state, budget):
        return state


def test_a_wrapper_that_replans_is_asked_to_in_each_period():
    problem = cb.types.Problem(COIN.spec, np.ones(1), 9, periods=3)
    assert Replans(FIRST).replan_rounds(problem) == (3, 6)


@pytest.mark.thorough
def test_the_best_fixed_mix_and_arm_are_those_that_really_earn_most():
    env = switching([1, 0], [0, 0.9])
    assert cb.run_trials(env, policies.best_mix(env), 1000, [300], 8).reward.mean() > 298
    env = switching([0.6, 0.1], [0, 1])  # the second has the better average, but never gets there
    trials = cb.run_trials(env, policies.best_mix(env, one_arm=True), 1000, [300])
    assert trials.reward.item() == pytest.approx(180)


def test_a_cap_on_each_round_leaves_out_the_arms_above_it():
    env, rules = arms([0.6, 0.9], [0.4, 0.7]), {"periods": 1000, "stop": "skip"}
    for value in (cb.fluid_value, cb.hindsight_value):
        assert value(env, 1000, [500], **rules).item() == pytest.approx(600, 1e-4)


def test_regret_against_hindsight_knows_each_trials_contexts(tmp_path):
    job = COIN, {"first": FIRST}, 20, [999], 6
    results = cb.sweep(*job, regret="hindsight", out=tmp_path / "a", **QUIET)
    assert results.reward.std() > 1 and "fluid_value" not in results
    np.testing.assert_allclose(results.hindsight_value, results.reward[0], 1e-4)
    np.testing.assert_allclose(cb.load(tmp_path / "a").regret, 0, atol=1e-2)
    with pytest.raises(ValueError, match="regret was 'hindsight' and is now True"):
        cb.sweep(*job, out=tmp_path / "a", **QUIET)
    with pytest.raises(ValueError, match="got 'fluid'"):
        cb.sweep(*job, regret="fluid")


def test_a_study_takes_hindsight_too():
    job = {"coin": COIN}, {"first": FIRST}, [10, 20], {"all": 999}, 3
    results = cb.study(*job, regret="hindsight", **QUIET)
    np.testing.assert_allclose(results.hindsight_value.squeeze(), results.reward.squeeze(), 1e-4)


@pytest.mark.thorough
def test_the_command_takes_hindsight_and_reports_on_it(tmp_path):
    rows = "".join(f"{x},{a},{x % 2},1\n" for x in range(4) for a in "ab")
    (path := tmp_path / "table.csv").write_text("context,arm,reward,cost\n" + rows)
    flags = "--budgets 99 --horizon 20 --trials 3 --policies greedy --regret hindsight"
    dispatch(["run", str(path), *flags.split(), "--out", str(tmp_path / "out")])
    np.testing.assert_allclose(cb.load(tmp_path / "out").regret, 0, atol=1e-2)


@pytest.fixture(scope="module")
def study():
    floor = [cb.at_least("reward", 0.5)]
    return cb.study(
        {"coin": COIN}, {"first": FIRST}, [20, 80], {"all": 999}, 9, constraints=floor, **QUIET
    )


def test_a_summary_has_the_quantiles_that_are_asked_for(study):
    last, table = study.isel(horizon=1), cb.summary(study, quantiles=[0.5, 0.9])
    for name in ("reward", "regret", "violation"):
        found = table[[f"{name}_q0.5", f"{name}_q0.9"]].iloc[1]
        np.testing.assert_allclose(found, np.quantile(last[name], [0.5, 0.9]), 1e-6)
    with pytest.raises(ValueError, match="quantiles"):
        cb.summary(study, quantiles=[90])


def test_growth_draws_the_violation(study):
    ax = cb.plots.growth(study, of="violation", ax=Figure().subplots())
    np.testing.assert_allclose(ax.lines[0].get_ydata(), study.violation.mean("trial").squeeze())
    assert ax.get_ylabel() == "violation"


def test_regret_by_round_is_the_plain_cumulative_one():
    results = cb.sweep(arms([1], [1]), {"first": FIRST}, 20, [5], 2, **QUIET)
    line = cb.plots.regret(results, by="round", ax=Figure().subplots()).lines[0]
    rounds = line.get_xdata()
    np.testing.assert_allclose(line.get_ydata(), rounds / 4 - np.minimum(rounds, 5), atol=1e-3)
