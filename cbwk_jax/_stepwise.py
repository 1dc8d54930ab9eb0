"""A policy's `update` in two steps, for worlds where rounds are skipped or feedback is late.

These are classes of their own, so that no name in a user's subclass can be mistaken for them.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import select
from cbwk_jax.core.draws import Draws
from cbwk_jax.types import (
    Decision,
    Feedback,
    Observation,
    Oracle,
    Policy,
    Problem,
    QueueLaw,
    Sample,
    State,
    component,
    static,
)

Played = Array | bool  # plain True where no round is skipped, which then costs nothing
Note = Any


def if_played(played: Played, new: Any, old: Any) -> Any:
    return new if played is True else select(jnp.asarray(played), new, old)


@component
class News:
    """The `part` of a `round`'s `feedback` that has arrived: `"reward"`, `"cost"` or `"both"`.

    The rest of the feedback is 0. Each round's news comes once, even if it was not `played`, which
    is also how a choice that never heard back is closed.
    """

    note: Note
    feedback: Feedback
    round: Array
    played: Played
    part: str = static(default="both")


class Stepwise(Policy):
    sees_row: ClassVar[bool] = False

    def hears_apart(self, problem: Problem) -> bool:
        """Whether it takes rewards and costs as each arrives. If not, it waits for both."""
        return False

    @abstractmethod
    def advance(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        known: Feedback,
        played: Played,
    ) -> tuple[State, Note]:
        """Move what moves on deciding, and note what `learn` will need.

        While costs are late, the `known` cost is this round's estimate, plus the errors of earlier
        estimates that have just come to light. A late reward is its estimate.
        """

    @abstractmethod
    def learn(self, problem: Problem, state: State, news: News) -> State: ...

    def recall(self, problem: Problem, state: State, sample: Sample) -> State:
        """Learn from an outcome that this run did not pay for, and so leave the prices alone."""
        return state

    def replan(self, problem: Problem, state: State, rounds: Array, change: Array) -> State:
        """Plan anew, off the schedule of `refit`. Since last time, b has grown `change`-fold."""
        return state

    def update(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> State:
        state, note = self.advance(problem, state, observation, decision, feedback, True)
        return self.learn(problem, state, News(note, feedback, observation.round, True))


@component
class Waiting(Stepwise):
    """A policy that has only `update`, which it gets once both parts have arrived."""

    inner: Policy

    def init(self, problem: Problem, draws: Draws) -> State:
        return self.inner.init(problem, draws)

    def decide(self, problem: Problem, state: State, *round: Any, **named: Any) -> Decision:
        return self.inner.decide(problem, state, *round, **named)

    def advance(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        known: Feedback,
        played: Played,
    ) -> tuple[State, Note]:
        return state, (observation, decision)

    def learn(self, problem: Problem, state: State, news: News) -> State:
        observation, decision = news.note
        updated = self.inner.update(problem, state, observation, decision, news.feedback)
        return if_played(news.played, updated, state)

    def recall(self, problem: Problem, state: State, sample: Sample) -> State:
        raise ValueError(
            f"{type(self.inner).__name__} cannot start from past data, since its update would also "
            "charge the costs to this budget; build it with policies.compose"
        )

    def queue_law(self, problem: Problem) -> QueueLaw | None:
        """A queue that moves late does not follow its law round by round."""
        return None if problem.spec.delays else self.inner.queue_law(problem)


def stepwise(policy: Policy) -> Stepwise:
    return policy if isinstance(policy, Stepwise) else Waiting(policy)


class Separable(Oracle):
    """An oracle that can model some targets alone, and so learn costs before their rewards."""

    forgets: ClassVar[bool] = False  # then it needs every round's sample, even of weight 0

    def for_targets(self, rows: slice, n_targets: int) -> Separable:
        return self
