"""The jobs that a GPU's figures are given for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import cbwk_jax as cb
from cbwk_jax import envs, oracles, policies
from experiments.quality.markets import lognormal_values, market_of
from experiments.speed.common import LASTING_RATE, reference_job


class GpuJob(NamedTuple):
    """`make` gives the environment and the policy. A round's budget is `rate`."""

    make: Callable[[], tuple[Any, Any]]
    n_trials: int
    rate: float = 1.0
    horizon: int = 2000
    regret: bool = False


@cb.component
class Thompson(cb.types.Policy):
    """Its state is each arm's successes and failures, from a uniform prior."""

    def init(self, problem: Any, draws: Any) -> Any:
        return jnp.ones((2, problem.spec.n_arms))

    def decide(self, problem: Any, state: Any, seen: Any, draws: Any) -> Any:
        chances = jax.random.beta(draws.key("thompson"), *state)
        return cb.types.Decision(chances.argmax(), 0.0, jnp.zeros(1), 1.0)

    def update(self, problem: Any, state: Any, seen: Any, decision: Any, feedback: Any) -> Any:
        return state.at[:, decision.arm].add(jnp.stack([feedback.reward, 1 - feedback.reward]))


def _coins() -> tuple[Any, Any]:
    ones, chances = np.ones((1, 10, 1)), np.linspace(0.3, 0.7, 10)[None]
    return envs.table(ones, chances, ones, noise=["bernoulli", 0]), Thompson()


def _on_linear(policy: Any) -> Callable[[], tuple[Any, Any]]:
    return lambda: (envs.linear(null_arm=True, n_resources=2), policy)


def _market(n_bidders: int) -> Callable[[], tuple[Any, Any]]:
    paced = policies.paced_bid()
    return lambda: (market_of(lognormal_values(n_bidders), paced, "first_price"), paced)


JOBS = {
    "reference": GpuJob(reference_job, 2**18, LASTING_RATE),
    "reference, 1024 trials": GpuJob(reference_job, 1024, LASTING_RATE),
    "reference, 10000 rounds": GpuJob(reference_job, 2**15, LASTING_RATE, 10_000),
    "aupd with regret": GpuJob(_on_linear(policies.aupd(oracles.ridge())), 2**16, regret=True),
    "auto": GpuJob(_on_linear(policies.auto()), 2**15),
    "auto, 600 trials": GpuJob(_on_linear(policies.auto()), 600),
    "auto, reference table": GpuJob(
        lambda: (reference_job()[0], policies.auto()), 2**13, LASTING_RATE
    ),
    "64 features": GpuJob(lambda: reference_job(n_features=64), 2**12),
    "128 features": GpuJob(lambda: reference_job(n_features=128), 2**12),
    "thompson": GpuJob(_coins, 2**13),
    "trees": GpuJob(_on_linear(policies.aupd(oracles.boosted_trees())), 2**11),
    "neural": GpuJob(_on_linear(policies.aupd(oracles.neural())), 2**11),
    "market of 5": GpuJob(_market(5), 2**16, 4.0, 5000),
    "market of 20": GpuJob(_market(20), 2**14, 4.0, 5000),
}
