"""`auto` on textbook problems and on routing, against values worked by hand."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cbwk_jax as cb
from tests import former_agents

AUTO, SAMPLES = cb.policies.auto(), Path(__file__).parent / "samples"


def arms(rewards, costs, **options):
    return cb.envs.table(None, [rewards], np.reshape(costs, (1, -1, 1)), **options)


@pytest.mark.parametrize(("horizon", "most"), [(2000, 0.05), (32_000, 0.015)])
def test_three_bernoulli_arms(horizon, most):
    env = arms([0.3, 0.6, 0.9], [0.1, 0.3, 0.9], noise="bernoulli", null_arm=True)
    reward = cb.run_trials(env, AUTO, horizon, [0.3 * horizon], 64, 7).reward.mean()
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


def test_on_real_routing_it_answers_nearly_all_and_beats_the_cheapest_model(shared):
    frame = pd.read_csv(shared / "llm-routing.csv")
    columns = {"context": "prompt", "arm": "model", "reward": "quality", "costs": "cost_usd"}
    env = cb.envs.from_frame(frame, features="task", **columns)
    trials = cb.run_trials(env, AUTO, 5000, [0.2], 64, 7)
    cheapest = 5000 * frame.quality[frame.model.str.startswith("llama")].mean()
    assert trials.rounds.mean() >= 4950 and trials.reward.mean() >= cheapest


@pytest.mark.thorough(name=["many"])
@pytest.mark.parametrize("name", former_agents.WORLDS)
def test_an_agent_saved_under_the_earlier_model_predicts_what_it_did(name):
    [path] = SAMPLES.glob(f"agent-format-*-auto-{name}")
    agent = cb.Agent.load(path, former_agents.policy(name))
    before = json.loads((SAMPLES / "agent-predictions.json").read_text())[name]
    np.testing.assert_allclose(former_agents.predicted(agent, name), before, 1e-3, 2e-5)
    x, rewards, costs = former_agents.world(name)
    for row in range(9):
        choice = agent.act(x[row])
        agent.learn(choice.id, rewards[row, choice.arm], costs[row, choice.arm])
    np.testing.assert_allclose(former_agents.predicted(agent, name), before, 0.3, 0.1)
