"""How the samples `agent-format-*-auto-*` were made, and what they are asked."""

import numpy as np

import cbwk_jax as cb
from cbwk_jax.types import Observation

# The features' shapes. "ridge" is of format 4, with over ten arrays and a root in blocks.
WORLDS = {"common": (9, 3, 5), "few": (9, 8), "many": (9, 10), "ridge": (9, 3, 13), "six": (9, 2)}


def policy(name):
    return cb.policies.auto(oracle=cb.oracles.ridge() if name == "ridge" else None)


def world(name):
    random = np.random.RandomState(0)
    x = random.uniform(size=WORLDS[name])
    traits = x[..., :2] if x.ndim == 3 else x[:, None, :2]
    rewards = 0.2 + 0.1 * np.arange(3) + 0.5 * traits[..., 0]
    costs = np.dstack([(1 + traits[..., 1]) * [0.01, 0.1, 1], 0.7 - rewards])
    return x, rewards, costs


def played(name):
    x, rewards, costs = world(name)
    spec, random = cb.envs.table(x, rewards, costs).spec, np.random.RandomState(1)
    agent = cb.Agent(policy(name), spec, 400, [200, 200], explore=0.5)
    for row in random.randint(9, size=80):
        arm = (choice := agent.act(x[row])).arm
        reward = random.uniform() < rewards[row, arm] if name == "few" else rewards[row, arm]
        agent.learn(choice.id, float(reward), costs[row, arm] * random.uniform(0.8, 1))
    return agent


def predicted(agent, name):
    """`[context, target, arm]`."""
    live = agent._rounds.compiled.agent
    shown = [np.broadcast_to(x, (3, x.shape[-1])) for x in np.float32(world(name)[0][:3])]
    ask = live.policy.learner.predict, live.problem, live.state.learned
    return np.array([ask[0](*ask[1:], Observation(x, 0, None)).mean for x in shown])
