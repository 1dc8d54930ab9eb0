"""The base of oracles that change a little of what another does."""

from __future__ import annotations

from jax import Array

from cbwk_jax._stepwise import Separable
from cbwk_jax.core.draws import Draws
from cbwk_jax.types import Estimate, Observation, Sample, State, Task, component


@component
class Wrapper(Separable):
    """Every call goes to the `oracle`."""

    oracle: Separable

    @property
    def with_shared_context(self) -> str:  # type: ignore[override]
        return self.oracle.with_shared_context

    @property
    def forgets(self) -> bool:  # type: ignore[override]
        return self.oracle.forgets

    def check(self, task: Task) -> None:
        self.oracle.check(task)

    def init(self, task: Task, draws: Draws) -> State:
        return self.oracle.init(task, draws)

    def predict(self, task: Task, state: State, observation: Observation) -> Estimate:
        return self.oracle.predict(task, state, observation)

    def update(self, task: Task, state: State, sample: Sample) -> State:
        return self.oracle.update(task, state, sample)

    def refit_rounds(self, horizon: int) -> tuple[int, ...]:
        return self.oracle.refit_rounds(horizon)

    def refit(self, task: Task, state: State, rounds: Array) -> State:
        return self.oracle.refit(task, state, rounds)
