"""The protocol of oracles."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from operator import attrgetter
from typing import ClassVar

from jax import Array

from cbwk_jax.core.component import State, component, forwarded
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.protocols.messages import Estimate, Observation, Sample
from cbwk_jax.core.protocols.specs import Task


class Oracle(ABC):
    """Learns the means of one or more targets, with bounds (AUPD, assumption 2).

    Attributes:
        with_shared_context: How it gets a model for each arm where all arms share their features.
            `"copied"` suits any oracle: each arm has a copy, which learns from that arm alone.
            `"split"` is faster: each copy is told of one arm only, and may get the other arms'
            samples with weight 0. `"whole"` is for an oracle that tells arms apart itself.
        learns_apart: Set it if a copy of the oracle can model the reward alone, and another the
            costs. Each is then learned when it arrives. Otherwise the oracle waits for both.
        learns_across_arms: Set it if, in an auction, one bid's outcome teaches it about the others.
            `auto` then bids by its means, and does not try each bid.
        forgets: Set it if `update` discounts old examples. It then gets a sample in every round.
        sees_means: Set it to be shown the true means, as `oracles.exact` is.
    """

    sees_means: ClassVar[bool] = False
    with_shared_context: ClassVar[str] = "copied"
    learns_apart: ClassVar[bool] = False
    learns_across_arms: ClassVar[bool] = False
    forgets: ClassVar[bool] = False

    def check(self, task: Task) -> None:  # noqa: B027
        """Raise ValueError, from shapes alone, if this oracle cannot serve the task."""

    @abstractmethod
    def init(self, task: Task, draws: Draws) -> State:
        """The state before any data.

        Args:
            task: It has 1 + K targets, or 1 or K where the reward and the costs are learned apart.
            draws: The trial's own.

        Returns:
            Any pytree whose shapes and dtypes then stay fixed.
        """

    @abstractmethod
    def predict(self, task: Task, state: State, observation: Observation) -> Estimate:
        """Estimate every target for every arm.

        Args:
            task: As in `init`.
            state: The latest.
            observation: Its `features` are `[n_arms, d]`.

        Returns:
            Arrays of `[M, n_arms]`.
        """

    @abstractmethod
    def update(self, task: Task, state: State, sample: Sample) -> State:
        """Take in one example. This runs every round, so keep it cheap.

        Args:
            task: As in `init`.
            state: The latest.
            sample: Its `features` are `[d]`, and its `values` `[M]`. Ignore one of `weight` 0.

        Returns:
            The next state.
        """

    def for_targets(self, rows: slice, n_targets: int) -> Oracle:
        """The copy that models these `rows` of the targets. Define it for settings per target."""
        return self

    def forget(self, task: Task, state: State, kept: Array, round: Array) -> State:
        """Multiply the weight of every example so far by `kept`.

        An oracle that defines it works with `oracles.forgetting` and `auto(memory=...)`.

        Args:
            task: As in `init`.
            state: The latest. It is called on the first state too, with `kept` = 1.
            kept: A number from ½ to 1.
            round: That of the sample which `update` gets next.
        """
        raise NotImplementedError

    def forget_arms(self, task: Task, state: State, arms: Array) -> State:
        """Start afresh on these arms. `auto` asks it of the model of costs, when a price changes.

        Args:
            task: As in `init`.
            state: The latest.
            arms: `[n_arms]` booleans, which in most calls are all False.

        Returns:
            The next state; by default the same.
        """
        return state

    def refit_rounds(self, horizon: int) -> tuple[int, ...]:
        """The numbers of rounds after which `refit` is due."""
        return ()

    def refit(self, task: Task, state: State, rounds: Array) -> State:
        """Costly work on the first `rounds` rounds, scheduled for live trials only.

        Past its horizon, an `Agent` repeats the last refit four times a horizon. Its samples'
        rounds count on, so a history should then overwrite its oldest rows.

        Args:
            task: As in `init`.
            state: The latest.
            rounds: One of `refit_rounds`, as a traced integer.

        Returns:
            The next state.
        """
        return state


@component
class OracleWrapper(Oracle):
    """It passes every call on to `oracle`. Subclass it, and override what should differ."""

    oracle: Oracle

    sees_means = property(attrgetter("oracle.sees_means"))
    with_shared_context = property(attrgetter("oracle.with_shared_context"))
    learns_apart = property(attrgetter("oracle.learns_apart"))
    learns_across_arms = property(attrgetter("oracle.learns_across_arms"))
    forgets = property(attrgetter("oracle.forgets"))
    check = forwarded("oracle", Oracle.check)
    init = forwarded("oracle", Oracle.init)
    predict = forwarded("oracle", Oracle.predict)
    update = forwarded("oracle", Oracle.update)
    forget_arms = forwarded("oracle", Oracle.forget_arms)
    refit_rounds = forwarded("oracle", Oracle.refit_rounds)
    refit = forwarded("oracle", Oracle.refit)

    def for_targets(self, rows: slice, n_targets: int) -> Oracle:
        return replace(self, oracle=self.oracle.for_targets(rows, n_targets))
