"""Sweeps and agents from before the learners' present defaults, and the first that have them.

`python -m tests.test_former_learners SWEEP AGENT` stores the samples, under those formats' numbers.
"""

import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import cbwk_jax as cb
from cbwk_jax import oracles, policies
from cbwk_jax.types import Observation
from tests.helpers import arms

SAMPLES = Path(__file__).parent / "samples"
FEATURES = np.random.RandomState(0).uniform(size=(9, 3, 2))
WORLDS = {
    "ridge": (arms([0.2, 0.5, 0.7], [1] * 3, noise=1), policies.aupd(oracles.ridge()), [1.0]),
    "bayes": (
        cb.envs.table(FEATURES, FEATURES[..., 0], FEATURES[..., 1:]),
        policies.auto(),
        FEATURES[0],
    ),
    "bids": (
        cb.envs.auctions(1, [1, 2], bids=[1, 2, 3], rule="first_price"),
        policies.auto(),
        [1.0],
    ),
}


def sweep(out, n_trials=2, **ridge):
    policy = policies.aupd(oracles.ridge(**ridge))
    return cb.sweep(
        WORLDS["ridge"][0], {"aupd": policy}, 30, [20], n_trials, out=out, progress=False
    )


def play(agent, name, n):
    for luck in np.random.RandomState(n).normal(size=n):
        choice = agent.act(WORLDS[name][2])
        outcome = (luck > 0) * np.array([1.0, 1 + choice.arm]) if name == "bids" else (luck, 1)
        agent.learn(choice.id, *outcome)


def believed(agent, name):
    live = agent._rounds.compiled.agent
    features = np.broadcast_to(np.float32(WORLDS[name][2]), (3, live.problem.spec.n_features))
    found = live.policy.learner.predict(
        live.problem, live.state.learned, Observation(features, 0, None)
    )
    return np.array(jax.tree.leaves(found)[:3])


@pytest.mark.parametrize("version", [7, 8, 9])
@pytest.mark.parametrize("name", WORLDS)
def test_an_agent_opens_with_its_beliefs_and_goes_on(name, version, tmp_path):
    agent = cb.Agent.load(SAMPLES / f"agent-format-{version}-{name}", WORLDS[name][1])
    then = json.loads((SAMPLES / f"agent-format-{version}-beliefs.json").read_text())[name]
    np.testing.assert_allclose(believed(agent, name), then, atol=1e-4)
    play(agent, name, 5)
    agent.save(tmp_path / "again")
    assert cb.Agent.load(tmp_path / "again", WORLDS[name][1]).rounds == 45


def test_an_earlier_sweep_opens_but_is_not_extended_by_other_learners(tmp_path):
    folder = shutil.copytree(SAMPLES / "format-5-learners", tmp_path / "copy")
    with pytest.warns(UserWarning, match="before what the learners see and learn changed"):
        assert sweep(folder).reward.equals(cb.load(folder).reward)
    with pytest.raises(ValueError, match="Read it with `load`.*a new folder"):
        sweep(folder, 4)


def test_todays_sweep_is_extended_and_tells_a_given_beta_from_the_default(tmp_path):
    folder = shutil.copytree(SAMPLES / "format-6-learners", tmp_path / "copy")
    with pytest.raises(ValueError, match=r"beta was None and is now 0\.3"):
        sweep(folder, beta=0.3)
    assert sweep(folder, 4).reward[..., :2].equals(cb.load(SAMPLES / "format-6-learners").reward)


if __name__ == "__main__":
    if not (folder := SAMPLES / f"format-{sys.argv[1]}-learners").exists():
        sweep(folder)
    beliefs = {}
    for name, (env, policy, _) in WORLDS.items():
        play(agent := cb.Agent(policy, env.spec, 100, [200]), name, 40)
        agent.save(SAMPLES / f"agent-format-{sys.argv[2]}-{name}")
        beliefs[name] = believed(agent, name).astype(float).round(6).tolist()
    (SAMPLES / f"agent-format-{sys.argv[2]}-beliefs.json").write_text(json.dumps(beliefs) + "\n")
