"""Parts as the release's manual showed how to write them."""

import jax.numpy as jnp

import cbwk_jax as cb
from cbwk_jax.types import Policy


@cb.component
class CountsRounds(cb.policies.Pacing):
    """It adds up the numbers of the rounds whose outcomes `test_agent.play` reports."""

    def init(self, problem):
        return jnp.zeros(())

    def prices(self, problem, state):
        return jnp.zeros_like(problem.budgets)

    def update(self, problem, state, observation, decision, feedback):
        return state + (observation.round % 7 != 3) * observation.round


@cb.component
class PassesOnUpdate(Policy):
    inner: Policy

    def init(self, problem, draws):
        return self.inner.init(problem, draws)

    def decide(self, problem, state, observation, draws):
        return self.inner.decide(problem, state, observation, draws)

    def update(self, problem, state, observation, decision, feedback):
        return self.inner.update(problem, state, observation, decision, feedback)


RELEASED = {
    "resolving": cb.policies.resolving(
        cb.oracles.ridge(prior=[1, 0, 0], units="raw"), every=9, window=8
    ),
    "waiting": PassesOnUpdate(cb.policies.paced(cb.oracles.ridge(prior=[1, 0, 0], units="raw"))),
    "pacing": cb.policies.compose(cb.oracles.arm_mean(width=1, prior=0), CountsRounds()),
}
