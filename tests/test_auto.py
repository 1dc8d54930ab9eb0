"""`auto` on textbook problems and on routing, against values worked by hand."""

import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import cbwk_jax as cb
from cbwk_jax.policies._auto.rechecks import Rechecks
from tests import former_agents

AUTO, SAMPLES = cb.policies.auto(), Path(__file__).parent / "samples"


def arms(rewards, costs, **options):
    return cb.envs.table(None, [rewards], np.reshape(costs, (1, -1, 1)), **options)


@pytest.mark.parametrize(("horizon", "most"), [(2000, 0.05), (32_000, 0.015)])
def test_three_bernoulli_arms(horizon, most):
    env = arms([0.3, 0.6, 0.9], [0.1, 0.3, 0.9], noise="bernoulli", null_arm=True)
    reward = cb.run_trials(
        env, AUTO, horizon, [0.3 * horizon], 128_000 * 8 // horizon, 7
    ).reward.mean()
    assert 1 - reward / (0.6 * horizon) < most  # the middle arm alone is the optimum


def test_it_finds_the_best_of_three_noiseless_arms():
    trials = cb.run_trials(arms([0.8, 0.85, 0.9], [1, 1, 1]), AUTO, 500, [500, 5000], 16)
    assert trials.reward.min() >= 445


def test_it_finishes_on_the_cheapest_arm_only_where_that_earns_more():
    thrifty, poor = (
        cb.run_trials(
            arms([r, 0.9, 0.95], [1e-4, 2e-3, 0.02], noise=[0.1, 0]), AUTO, 500, [0.1], 16
        )
        for r in (0.8, 0.02)
    )
    assert thrifty.rounds.min() >= 495 and thrifty.reward.min() >= 396
    assert poor.rounds.mean() < 250 and poor.reward.mean() > 2 * 0.02 * 500


def test_units_and_the_order_of_arms_do_not_matter():
    rewards, costs = np.array([0.4, 0.9, 0.7]), np.array([0.05, 0.9, 0.3])

    def earned(order, r=1.0, c=1.0):
        env = arms(r * rewards[order], c * costs[order], noise=[0.2 * r, 0.05 * c])
        return np.asarray(cb.run_trials(env, AUTO, 500, [2 * c, 100 * c], 1024).reward) / r

    usual = earned([0, 1, 2])
    for other in earned([2, 1, 0]), earned([0, 1, 2], r=1e6), earned([0, 1, 2], c=1e-6):
        error = np.sqrt((usual.var(axis=1) + other.var(axis=1)) / 1024)
        assert (abs(usual - other).mean() < 5) and (abs((usual - other).mean(1)) < 3 * error).all()


def test_a_dozen_coin_flip_arms_come_close_to_the_best_mix():
    rewards = np.linspace(0.35, 0.9, 12)
    env = arms(rewards, np.geomspace(1e-3, 1, 12), noise=["bernoulli", 0])
    budget = 5000 * np.geomspace(1e-3, 1, 12)[8]  # the ninth arm's, on a concave frontier
    assert cb.run_trials(env, AUTO, 5000, [budget], 64).reward.mean() > 0.97 * 5000 * rewards[8]


@pytest.mark.thorough
def test_on_real_routing_it_answers_nearly_all_and_beats_the_cheapest_model(shared):
    frame = pd.read_csv(shared / "llm-routing.csv")
    columns = {"context": "prompt", "arm": "model", "reward": "quality", "costs": "cost_usd"}
    env = cb.envs.from_frame(frame, features="task", **columns)
    trials = cb.run_trials(env, AUTO, 5000, [0.2], 64, 7)
    cheapest = 5000 * frame.quality[frame.model.str.startswith("llama")].mean()
    assert trials.rounds.mean() >= 4950 and trials.reward.mean() >= cheapest


@pytest.mark.thorough(name=["many", "ridge"])
@pytest.mark.parametrize("name", former_agents.WORLDS)
def test_an_agent_saved_in_each_format_predicts_what_it_did(name):
    [path] = SAMPLES.glob(f"agent-format-*-auto-{name}")
    agent = cb.Agent.load(path, former_agents.policy(name))
    before = json.loads((SAMPLES / "agent-predictions.json").read_text())[name]
    np.testing.assert_allclose(former_agents.predicted(agent, name), before, 1e-3, 2e-5)
    x, rewards, costs = former_agents.world(name)
    for row in range(9):
        choice = agent.act(x[row])
        agent.learn(choice.id, rewards[row, choice.arm], costs[row, choice.arm])
    np.testing.assert_allclose(former_agents.predicted(agent, name), before, 0.3, 0.1)


def test_a_sale_moves_reward_and_cost_together_so_low_prices_are_soon_dropped():
    env = cb.envs.pricing(seed=1)  # the top price alone would sell all 63 items
    assert cb.run_trials(env, AUTO, 4000, [63], 64, 1).reward.mean() > 0.9 * 63


@pytest.mark.parametrize(("stop", "least"), [("skip", 1190), ("strict", 650)])
def test_an_arm_that_costs_more_than_the_budget_does_not_spoil_the_run(stop, least):
    """Under the strict stop, a third of runs try it first, and the rest earn 1000 or 1200."""
    rewards, costs = np.array([0.5, 0.6, 0.9]), np.array([0.005, 0.01, 25])
    worlds = (arms(rewards[[*x]], costs[[*x]]) for x in itertools.permutations(range(3)))
    assert (
        np.mean([cb.run_trials(x, AUTO, 2000, [20], 16, stop=stop).reward for x in worlds]) > least
    )


def test_it_risks_the_run_where_the_known_arms_earn_little():
    trials = cb.run_trials(arms([0.05, 0.9, 0.9], [0.005, 0.01, 25]), AUTO, 2000, [20], 16)
    assert not np.isclose(trials.reward, 100, rtol=0.1).any() and trials.reward.max() > 1700


@pytest.mark.parametrize(("later", "plays"), [([0.01, 0.1, 0.02], 2), ([0.01, 1, 1], 0)])
def test_it_notices_a_new_price_within_a_few_periods(later, plays):
    """First only the middle arm is worth its cost. Then the last gets cheap, or it gets dear."""
    rewards, options = [0.7, 0.8, 0.95], {"cost_range": (0, 1), "noise": [0.05, 0]}
    worlds = [arms(rewards, costs, **options) for costs in ([0.01, 0.1, 1], later)]
    env = cb.envs.phases(worlds, [0, 1500])
    trace = cb.run_trials(env, AUTO, 3000, [300], 16, periods=6, trace=True).trace
    arm, estimate = trace.action[0], trace.cost_estimate[0, ..., 0]
    assert (arm[:, 1000:1500] == 1).mean() > 0.9 and (arm[:, 2500:] == plays).mean() > 0.85
    known = np.abs(estimate / np.array(later)[arm] - 1)[:, 2500:][arm[:, 2500:] >= 0]
    assert known.mean() < 0.05


def test_one_mispriced_call_or_a_long_tail_is_no_change_of_price():
    def alarms(costs):
        def step(state, cost):
            return state.after_outcome(0, cost[None], jnp.bool_(True), True)

        return np.flatnonzero(jax.lax.scan(step, Rechecks.start(arms([1], [1]).spec), costs)[1])

    costs = np.random.default_rng(0).lognormal(0, 0.8, 5000)
    costs[[700, 900, 1100]] = 1e6, 1e-6, 0
    assert not alarms(costs).size
    assert alarms(costs * np.where(np.arange(5000) < 3000, 1, 0.02)).tolist() == [3003]
