"""An oracle that knows the true means, to measure the regret that is due to pacing alone."""

from __future__ import annotations

from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.types import Estimate, Observation, Oracle, Sample, Task, component


@component
class Exact(Oracle):
    with_shared_context = "whole"
    learns_apart = True
    learns_across_arms = True
    sees_means = True

    def init(self, task: Task, draws: Draws) -> None:
        return None

    def predict(self, task: Task, state: None, observation: Observation) -> Estimate:
        means = observation.means
        assert means is not None
        return Estimate(means, means, means)

    def update(self, task: Task, state: None, sample: Sample) -> None:
        return None


@factory
def exact() -> Oracle:
    """The true means, with no width. It is the only oracle that sees them."""
    return Exact()
