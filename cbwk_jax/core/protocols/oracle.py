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
    """Learns the means of one or more targets, with confidence bounds (AUPD, assumption 2).

    A subclass defines `init`, `predict` and `update`. Every method gets the same `task` as `init`,
    and the latest `state`. `update`, `forget`, `forget_arms` and `refit` return the next state.

    Attributes:
        with_shared_context: How each arm gets a model of its own where all arms share their
            features. `"copied"` suits any oracle: each arm has a copy, which learns from that arm
            alone. `"split"` is faster: each copy has a task of one arm, and may get the other arms'
            samples with weight 0. `"whole"` is for an oracle that tells arms apart itself.
        learns_apart: Set it if a copy of the oracle can model the reward alone, and another the
            costs. Each is then learned when it arrives. Otherwise the oracle waits for both.
        learns_across_arms: Set it if, in an auction, the oracle learns about all bids from the
            outcome of one. `auto` then bids by the estimated means, and does not try each bid.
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
        """The state before any data, as any pytree whose shapes and dtypes then stay fixed.

        Args:
            task: It has M = 1 + K targets, or 1 or K if the reward and the costs are learned apart.
            draws: The trial's random numbers.
        """

    @abstractmethod
    def predict(self, task: Task, state: State, observation: Observation) -> Estimate:
        """Estimate every target for every arm, `[M, n_arms]`, from features `[n_arms, d]`."""

    @abstractmethod
    def update(self, task: Task, state: State, sample: Sample) -> State:
        """Learn from one example. This runs in every round, so keep it cheap.

        Args:
            sample: Its `features` are `[d]`, and its `values` `[M]`. Ignore one of `weight` 0.
        """

    def for_targets(self, rows: slice, n_targets: int) -> Oracle:
        """The copy that models these `rows` of the targets. Define it for per-target settings."""
        return self

    def forget(self, task: Task, state: State, kept: Array, round: Array) -> State:
        """Multiply the weight of every example so far by `kept`.

        An oracle that defines it works with `oracles.forgetting` and `auto(memory=...)`.

        Args:
            kept: A number from ½ to 1. The method is also called on the first state, with 1.
            round: The round of the sample that `update` gets next.
        """
        raise NotImplementedError

    def forget_arms(self, task: Task, state: State, arms: Array) -> State:
        """Forget all about these arms. `auto` calls it on the model of costs when a price changes.

        Args:
            arms: `[n_arms]` booleans, which in most calls are all False.
        """
        return state

    def refit_rounds(self, horizon: int) -> tuple[int, ...]:
        """The numbers of rounds after which `refit` is due."""
        return ()

    def refit(self, task: Task, state: State, rounds: Array) -> State:
        """Do costly fitting on the first `rounds` rounds. It is scheduled only for live trials.

        Past its horizon, an `Agent` repeats the last refit four times per horizon. The rounds of
        its samples keep growing, so a stored history should then overwrite its oldest rows.

        Args:
            rounds: One of `refit_rounds`, as a traced integer.
        """
        return state


@component
class OracleWrapper(Oracle):
    """An oracle that passes its calls on to `oracle`. Subclass it, and override what differs.

    Only `forget` is not passed on, since `oracles.forgetting` applies it to the inner oracle.
    """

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
