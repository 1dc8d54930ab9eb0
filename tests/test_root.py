"""The block-triangular root, and agents that were saved with a whole one."""

from pathlib import Path

import jax
import numpy as np
import pytest

import cbwk_jax as cb
from cbwk_jax.oracles._least_squares import LeastSquares, block_ends
from tests.helpers import teach

AUPD = cb.policies.aupd(cb.oracles.ridge())


def test_saved_agents_have_these_blocks():
    found = [block_ends(d) for d in (1, 8, 13, 16, 33, 64)]
    assert found == [[1], [8], [5, 9, 13], [8, 12, 16], [9, 17, 25, 33], [16, 32, 48, 64]]
    assert [len(block_ends(d)) for d in (23, 24, 47, 48, 160, 161, 384)] == [5, 3, 6, 3, 10, 5, 8]


@pytest.mark.parametrize("d", [13, 50])
def test_several_blocks_give_the_closed_form(d):
    random = np.random.default_rng(0)
    x, y, probe = random.normal(size=(90, d)), random.normal(size=90), random.normal(size=(4, d))
    oracle = cb.oracles.ridge(beta=0.001, reg=0.5, units="raw", prior=0)
    estimate = teach(oracle, x, y, probe, (-50.0, 50.0))
    inverse = np.linalg.inv(0.5 * np.eye(d) + x.T @ x)
    width = 0.1 * np.sqrt(np.diag(probe @ inverse @ probe.T))
    np.testing.assert_allclose(estimate.mean[0], probe @ inverse @ x.T @ y, atol=1e-4)
    np.testing.assert_allclose(estimate.upper[0] - estimate.mean[0], width, rtol=1e-4)


def test_a_huge_example_leaves_its_feature_able_to_learn():
    fit = LeastSquares.prior(12, 1, 1.0).absorb(1e9 * np.eye(12)[9], np.zeros(1))
    assert 0 < fit.root.diagonal()[9] < 1e-5


def test_any_root_becomes_blocks_with_its_covariance_whatever_the_units():
    units = 10.0 ** np.arange(-6, 7)[:, None]
    square = np.float32(units * np.random.default_rng(0).normal(size=(2, 13, 13)))
    like = jax.tree.map(lambda x: np.stack([x, x]), LeastSquares.prior(13, 1, 1.0).root)
    made = like.like(square).whole()
    found, expected = ((x / units) @ (x / units).mT for x in (made, square))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_array_equal(like.like(made).whole(), made)


@pytest.mark.parametrize(
    ("name", "arms", "estimate"),
    [
        ("1-wide", "0100210222", None),
        ("4-wide", "0120010222", 0.396869),
        ("4-shared", "2010122002", 0.560342),
        ("5", "0120010222", 0.396869),
    ],
)
def test_saved_agents_with_13_features_carry_on(name, arms, estimate):
    """Each was saved after 30 of these rounds. The code that saved it then chose these arms."""
    random = np.random.default_rng(0)
    x = random.random((40, 3, 13))
    y = x @ random.random((13, 2)) / 13
    then = cb.policies.aupd(cb.oracles.ridge(beta=0.3))
    agent = cb.Agent.load(Path(__file__).parent / "samples" / f"agent-format-{name}", then)
    for t, arm in enumerate(map(int, arms), 30):
        choice = agent.act(x[t, 0] if "shared" in name else x[t])
        assert choice.arm == arm
        agent.learn(choice.id, y[t, arm, 0], y[t, arm, 1:])
    if estimate:
        assert agent._rounds.compiled.decision.read()[1] == pytest.approx(estimate, abs=2e-6)


def test_a_new_arms_features_leave_the_others_estimates_as_they_were():
    frame = cb.data.routing_stand_in(n_prompts=60)
    columns = {"context": "prompt", "arm": "model", "reward": "quality", "costs": "cost_usd"}
    env = cb.envs.from_frame(frame, **columns, features="task", shared_context=False)
    agents = [cb.Agent(AUPD, env.spec, 100, [1e3], encoder=cb.envs.encoder(env)) for _ in "ab"]
    estimates = []
    for agent in agents:
        for t, task in enumerate(frame.task[::5][:40]):
            if t == 30 and estimates:
                agent.add_arm("new")
            available = {"new": False} if t >= 30 and estimates else None
            choice = agent.act({"task": task}, available=available)
            agent.learn(choice.id, t * choice.arm % 7 / 7, 1e-4 * choice.arm)
        estimates.append(agent._rounds.compiled.decision.read())
    assert len(block_ends(env.spec.n_features)) > 2
    np.testing.assert_allclose(*estimates, rtol=1e-4)
