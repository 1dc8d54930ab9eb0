"""The protocol of pacing rules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

from jax import Array

from cbwk_jax.types import (
    Budget,
    Decision,
    Estimate,
    Feedback,
    Observation,
    Problem,
    QueueLaw,
    State,
)


def optimistic(estimate: Estimate) -> tuple[Array, Array]:
    """r̂ `[A]`, the upper bound on reward, and č `[K, A]`, the lower bound on cost."""
    return estimate.upper[0], estimate.lower[1:]


def plain(estimate: Estimate) -> tuple[Array, Array]:
    """The means of reward `[A]` and cost `[K, A]`."""
    return estimate.mean[0], estimate.mean[1:]


class Pacing(ABC):
    """Sets a price on each resource. Subclasses define `init`, `prices` and `update`.

    With periods, `problem` describes one period, and `round` counts from that period's start. The
    rule's state carries over from each period to the next.

    With constraints, the rule sees each constraint as one more resource, and the objective as the
    reward. A rule that cannot handle that sets `takes_constraints` to False.
    """

    takes_constraints: ClassVar[bool] = True

    def check(self, problem: Problem) -> None:  # noqa: B027
        """Raise ValueError, from shapes alone, if this rule cannot pace the problem."""

    @abstractmethod
    def init(self, problem: Problem) -> State:
        """The state before round 0.

        Args:
            problem: Its `budgets` and `rate` are `[K]`. Every method gets the same one.

        Returns:
            Any pytree whose shapes and dtypes then stay fixed.
        """

    @abstractmethod
    def prices(self, problem: Problem, state: State) -> Array:
        """λ `[K]`: the reward that one unit of each resource is worth."""

    @abstractmethod
    def update(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> State:
        """The next state, after each round that was played, even if its outcome is late.

        Args:
            problem: As in `init`.
            state: The one that set this round's prices.
            observation: From before the round; `remaining` is `[K]`.
            decision: Its `cost_estimate` `[K]` is the played arm's, from `outlook`.
            feedback: One `reward`, and a `cost` of `[K]`. A late one is the decision's estimate,
                plus the errors of earlier estimates whose outcomes have just arrived.
        """

    def outlook(
        self, problem: Problem, state: State, observation: Observation, estimate: Estimate
    ) -> tuple[Array, Array]:
        """The reward `[A]` and costs `[K, A]` that arms are scored on: by default r̂ and č.

        Args:
            problem: As in `init`.
            state: The latest.
            observation: This round's.
            estimate: Arrays of `[1 + K, A]`, where A is `n_actions`. The null arm's are 0.
        """
        return optimistic(estimate)

    def replan(self, problem: Problem, state: State, budget: Budget) -> State:
        """Plan again as a new period starts, or when an `Agent`'s budget or forecast changes."""
        return state

    @property
    def replans_each_period(self) -> bool:
        """Whether to call `replan` at each period's start. Runs are faster if this is False."""
        return type(self).replan is not Pacing.replan

    def recorded(self, problem: Problem, state: State) -> dict[str, Array]:
        """See `Policy.recorded`."""
        return {}

    def queue(self, problem: Problem, state: State) -> Array:
        """See `Policy.queue`."""
        return self.prices(problem, state)

    def queue_law(self, problem: Problem) -> QueueLaw | None:
        """See `Policy.queue_law`."""
        return None
