"""The protocol of policies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from operator import attrgetter
from typing import Any

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import if_played
from cbwk_jax.core.component import State, component, forwarded
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.protocols.messages import (
    Budget,
    Decision,
    EarlyFeedback,
    Feedback,
    Observation,
    PendingSample,
    QueueLaw,
    Sample,
)
from cbwk_jax.core.protocols.specs import Problem


class Policy(ABC):
    """Picks arms and learns from their outcomes. `policies.compose` builds one from parts.

    A subclass defines `init` and `decide`, and takes in outcomes in one of two ways. With `update`,
    it gets each round's whole outcome once that has arrived. With `advance` and `learn`, it moves
    its prices as each round ends, and learns from outcomes whenever they arrive.

    Every method gets the same `problem` as `init`, and the latest `state`. `update`, `learn`,
    `replan` and `refit` return the next state.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        has_advance, has_learn = cls.advance is not Policy.advance, cls.learn is not Policy.learn
        is_update_unused = has_advance and "update" in vars(cls) and "advance" not in vars(cls)
        if has_advance != has_learn or is_update_unused:
            raise TypeError(
                f"{cls.__name__} must take in outcomes either with update(), or with both "
                "advance() and learn(). If one of these is a helper of your own, rename it"
            )

    @property
    def sees_means(self) -> bool:
        """Whether observations carry the true means."""
        return False

    @property
    def sees_row(self) -> bool:
        """Whether observations carry the context's row of the table."""
        return False

    @property
    def takes_constraints(self) -> bool:
        """Whether it may play a run with constraints. Its prices and queue are then `[K + C]`."""
        return False

    @property
    def moves_at_once(self) -> bool:
        """Whether it defines `advance`. If not, its `queue_law` cannot hold with late feedback."""
        return type(self).advance is not Policy.advance

    def check(self, problem: Problem) -> None:  # noqa: B027
        """Raise ValueError, from shapes alone, if this policy cannot play the problem."""

    @abstractmethod
    def init(self, problem: Problem, draws: Draws) -> State:
        """The state before round 0, as any pytree whose shapes and dtypes then stay fixed.

        Args:
            problem: Its `budgets` are `[K]`.
            draws: The trial's random numbers.
        """

    @abstractmethod
    def decide(
        self, problem: Problem, state: State, observation: Observation, draws: Draws
    ) -> Decision:
        """Choose this round's arm.

        Args:
            observation: Its `features` are `[n_arms, d]`, and `remaining` is `[K]`.
            draws: This round's random numbers.

        Returns:
            One arm below `n_actions`, with a `cost_estimate` of `[K]`.
        """

    def update(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> State:
        """Take in a round's whole outcome, once it has arrived. Skipped rounds are left out.

        By default this is `advance` and then `learn`, so your own loop can call it on any policy.

        Args:
            state: Without delays, this is the state that `decide` got.
            observation: What `decide` got, so this round's cost is not yet taken from `remaining`.
            decision: What `decide` returned.
            feedback: One `reward` and a `cost` of `[K]`; both are 0 for the null arm.
        """
        if type(self).advance is Policy.advance:
            raise TypeError(f"{type(self).__name__} must define update(), or advance() and learn()")
        known = EarlyFeedback(
            feedback.reward, feedback.cost, True, True, revealed=feedback.revealed
        )
        state, memo = self.advance(problem, state, observation, decision, known)
        pending = PendingSample.of(problem.spec, observation, decision.arm, memo)
        return self.learn(problem, state, pending.completed(feedback, observation.round))

    def advance(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        feedback: EarlyFeedback,
    ) -> tuple[State, Any]:
        """Move queues and prices as a round ends. It is called in every round, even a skipped one.

        Args:
            observation: What `decide` got.
            decision: What `decide` returned.
            feedback: What is known so far. A late reward or cost is replaced by its estimate.

        Returns:
            The next state, and a memo: any pytree, or None, which `learn` gets with the outcome.
        """
        return state, (observation, decision, problem.period_end)

    def learn(self, problem: Problem, state: State, sample: Sample) -> State:
        """Learn from an observed outcome: this round's, an earlier round's, or one from past data.

        Ignore a `sample` of `weight` 0.
        """
        if sample.is_past:
            raise ValueError(
                f"{type(self).__name__} cannot start from past data, since its update() would also "
                "charge the costs to this budget. Define advance() and learn(), or use compose"
            )
        observation, decision, period_end = sample.memo
        then = replace(problem, period_end=period_end)
        outcome = Feedback(sample.values[0], sample.values[1:], revealed=sample.revealed)
        updated = self.update(then, state, observation, decision, outcome)
        return if_played(True if sample.observed is None else sample.observed, updated, state)

    def learns_apart(self, problem: Problem) -> bool:
        """Whether `learn` takes a reward and its costs as two samples, each when it arrives."""
        return False

    def replan(self, problem: Problem, state: State, budget: Budget) -> State:
        """Plan again with the remaining budget.

        It is called before each of the `replan_rounds`. An `Agent` also calls it after `refill`
        and `revise`, and from time to time once its traffic departs from the forecast.
        """
        return state

    def replan_rounds(self, problem: Problem) -> tuple[int, ...]:
        """The rounds before which `replan` is due. By default, the start of each new period."""
        return () if type(self).replan is Policy.replan else problem.period_starts

    def recorded(self, problem: Problem, state: State) -> dict[str, Array]:
        """Extra values to record, by name, in `Trace.recorded` and `Curve.recorded`."""
        return {}

    def prices(self, problem: Problem, state: State) -> Array:
        """The price of each resource, in reward per unit, `[K]`. Results record it."""
        return jnp.zeros(problem.spec.n_prices)

    def queue(self, problem: Problem, state: State) -> Array:
        """The virtual queue `[K]`, which results record. By default it is the prices."""
        return self.prices(problem, state)

    def queue_law(self, problem: Problem) -> QueueLaw | None:
        """The recursion that `invariants.check` should verify for the queue, if any."""
        return None

    def refit_rounds(self, problem: Problem) -> tuple[int, ...]:
        """The numbers of rounds after which `refit` is due."""
        return ()

    def refit(self, problem: Problem, state: State, rounds: Array) -> State:
        """Do costly fitting. It is scheduled only for trials that have not stopped.

        Args:
            rounds: One of `refit_rounds`, as a traced integer.
        """
        return state


@component
class PolicyWrapper(Policy):
    """A policy that passes every call on to `inner`. Subclass it, and override what differs."""

    inner: Policy

    sees_means = property(attrgetter("inner.sees_means"))
    sees_row = property(attrgetter("inner.sees_row"))
    takes_constraints = property(attrgetter("inner.takes_constraints"))
    moves_at_once = property(attrgetter("inner.moves_at_once"))
    check = forwarded("inner", Policy.check)
    init = forwarded("inner", Policy.init)
    decide = forwarded("inner", Policy.decide)
    advance = forwarded("inner", Policy.advance)
    learn = forwarded("inner", Policy.learn)
    learns_apart = forwarded("inner", Policy.learns_apart)
    replan = forwarded("inner", Policy.replan)
    recorded = forwarded("inner", Policy.recorded)
    prices = forwarded("inner", Policy.prices)
    queue = forwarded("inner", Policy.queue)
    queue_law = forwarded("inner", Policy.queue_law)
    refit_rounds = forwarded("inner", Policy.refit_rounds)
    refit = forwarded("inner", Policy.refit)

    def replan_rounds(self, problem: Problem) -> tuple[int, ...]:
        own = () if type(self).replan is PolicyWrapper.replan else problem.period_starts
        return tuple(sorted({*own, *self.inner.replan_rounds(problem)}))
