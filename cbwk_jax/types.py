"""What crosses a boundary in a round, and the three protocols.

Component code is written for one trial; the engine batches it. Arrays that cover reward
and costs together have a *target* axis of length 1 + K: reward first, then each resource.
`n_arms` leaves out the null arm, and `n_actions` counts it, as the last.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import field
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.component import component as component
from cbwk_jax.core.component import derived
from cbwk_jax.core.component import static as static
from cbwk_jax.core.delays import Delays
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.periods import period_of
from cbwk_jax.core.scaling import Scaling as Scaling

State = Any


@component
class Spec:
    """What an environment tells every policy about itself.

    Attributes:
        ranges: `[1 + K, 2]`, the least and greatest mean of reward and of each cost.
        n_arms: Arms, not counting the null arm.
        n_features: Features per arm.
        null_arm: Whether the engine appends an arm with no reward and no cost.
        arm_names: Names for results and plots, not counting the null arm.
        resource_names: Likewise.
        shared_context: True if every arm is shown the same features, so each needs its own model.
        scaling: Where the features lie. Tables work it out, and a run measures it if it is None.
        bulk: `[1 + K, 2]`, the share of each end of the ranges that is reached without a table's
            outliers; None is all of it.
        restricts_arms: True if some arm is not always available.
        delays: From `envs.delayed`; None if feedback comes at once.
    """

    ranges: Array
    n_arms: int = static()
    n_features: int = static()
    null_arm: bool = static(default=False)
    arm_names: tuple[str, ...] | None = static(default=None)
    resource_names: tuple[str, ...] | None = static(default=None)
    shared_context: bool | None = static(default=None, kw_only=True)
    scaling: Scaling | None = derived()
    bulk: Array | None = derived()
    restricts_arms: bool | None = static(default=None, kw_only=True)
    delays: Delays | None = field(default=None, kw_only=True)

    @property
    def n_resources(self) -> int:
        """K."""
        return self.ranges.shape[-2] - 1

    @property
    def n_actions(self) -> int:
        """Arms, counting the null arm."""
        return self.n_arms + self.null_arm

    @property
    def usual_ranges(self) -> Array:
        """The `ranges` without outliers."""
        return self.ranges if self.bulk is None else self.ranges * self.bulk

    @property
    def scales(self) -> Array:
        """`[1 + K]`, the lengths of the `usual_ranges`: the units that defaults are stated in."""
        return span(self.usual_ranges)


@component
class Standing:
    """Where an `Agent` stands, since its traffic need not keep to the horizon.

    Attributes:
        round: It counts on past the horizon, where that of an `Observation` stays at the last.
        rounds_left: By the latest forecast; at least 1.
        remaining: `[K]`, as in `Observation`.
        is_cost_known: Whether the cost that a round ends on was observed, and not estimated.
    """

    round: Array
    rounds_left: Array
    remaining: Array
    is_cost_known: Array


@component
class Problem:
    """What a policy knows before round 0: the `spec`, the `budgets` `[K]` and the `horizon`.

    `periods` and `carry_over` are as in `run_trials`, and None with one period. Only an `Agent`
    gives a `standing`.
    """

    spec: Spec
    budgets: Array
    horizon: int = static()
    periods: int | None = static(default=None, kw_only=True)
    carry_over: bool | None = static(default=None, kw_only=True)
    standing: Standing | None = field(default=None, kw_only=True)

    @property
    def rate(self) -> Array:
        """b = B/T for each resource."""
        return self.budgets / self.horizon

    def rounds_left(self, round: Array) -> Array:
        """The rounds that `remaining` has to last, this one included: to the period's end."""
        if self.standing is not None:
            return self.standing.rounds_left
        if self.periods is None:
            return self.horizon - round
        return period_of(round, self.horizon, self.periods)[2] - round


@component
class Task:
    """What an oracle is asked to model: targets with these `ranges` `[M, 2]`. See also `Spec`.

    If it `has_reward`, that is the first target. The others are costs.
    """

    ranges: Array
    n_arms: int = static()
    n_features: int = static()
    horizon: int = static()
    shared_context: bool | None = static(default=None, kw_only=True)
    scaling: Scaling | None = derived()
    bulk: Array | None = derived()
    has_reward: bool = static(default=True, kw_only=True)

    @property
    def n_targets(self) -> int:
        """M."""
        return self.ranges.shape[0]

    @property
    def span(self) -> Array:
        """The length of each target's range, or 1 where it has none."""
        return span(self.ranges)

    @property
    def usual_ranges(self) -> Array:
        """As in `Spec`."""
        return self.ranges if self.bulk is None else self.ranges * self.bulk

    @property
    def scales(self) -> Array:
        """As in `Spec`."""
        return span(self.usual_ranges)


def span(ranges: Array) -> Array:
    """The length of each range, or 1 where it has none, so that it can divide."""
    length = ranges[..., 1] - ranges[..., 0]
    return length * (length > 0) + (length <= 0)


@component
class Observation:
    """What a policy sees before it decides.

    Attributes:
        features: `[n_arms, d]`. The null arm has no row.
        round: Counted from 0.
        remaining: `[K]`, the budgets less the observed costs so far. With periods it is what this
            one has left, and a cost that has yet to arrive counts as its `cost_estimate`.
        means: `[targets, n_arms]` for components that set `sees_means`, else None.
        available: `[n_actions]` booleans, or None in a world where all arms always are.
        row: The context's, for `resolving` with a forecast; else None.
    """

    features: Array
    round: Array
    remaining: Array
    means: Array | None = None
    available: Array | None = field(default=None, kw_only=True)
    row: Array | None = field(default=None, kw_only=True)


@component
class Estimate:
    """An oracle's `mean`, `lower` and `upper` bound, each `[targets, arms]`.

    One with a posterior also gives two standard deviations of that shape: `deviation`, of its
    belief about the mean, and `noise`, of an outcome around that mean.
    """

    mean: Array
    lower: Array
    upper: Array
    deviation: Array | None = None
    noise: Array | None = None

    @property
    def uncertainty(self) -> Array:
        """`deviation` or, without a posterior, the distance to the further bound."""
        if self.deviation is not None:
            return self.deviation
        return jnp.maximum(self.upper - self.mean, self.mean - self.lower)

    def sample(self, draws: Draws, scale: Array | float = 1.0) -> Array:
        """mean + scale · uncertainty · N(0, 1), drawn apart for each target and arm."""
        return self.mean + scale * self.uncertainty * draws.normal("posterior", self.mean.shape)

    @staticmethod
    def around(mean: Array, width: Array | float, ranges: Array) -> Estimate:
        """mean ± width, clipped to the ranges."""
        low, high = ranges[:, :1], ranges[:, 1:]
        return Estimate(*(jnp.clip(x, low, high) for x in (mean, mean - width, mean + width)))


@component
class Sample:
    """One example for an oracle: the played `arm`'s `features` `[d]` and observed `values` `[M]`.

    `weight` is 1, or 0 in a round that teaches nothing (the null arm, or a skip). `arm`, `weight`
    and `round` are single numbers.
    """

    features: Array
    arm: Array
    values: Array
    weight: Array
    round: Array


@component
class Decision:
    """The `arm` to play, the estimates it was chosen on, and its `probability` of being chosen.

    `cost_estimate` is `[K]`, and the others are single numbers. An arm outside 0 to
    `n_actions` − 1, one that is not available, or an estimate that is not finite, flags the trial.
    """

    arm: Array
    reward_estimate: Array
    cost_estimate: Array
    probability: Array


@component
class Feedback:
    """The observed `reward` and `cost` `[K]` of the arm played."""

    reward: Array
    cost: Array


@component
class QueueLaw:
    """A policy's promise that Q ← [Q + gain·(cost_estimate − target)]⁺ from round `start` on."""

    gain: Array
    target: Array
    start: Array


class Environment(ABC):
    """A world: an instance per trial, then a context and an outcome per round.

    Subclasses have a `spec` field or property. Their methods never meet the null arm.
    """

    if TYPE_CHECKING:

        @property
        def spec(self) -> Spec: ...

    def instance(self, draws: Draws) -> State:
        """Draw what stays fixed through a trial. None means that all trials share one world.

        Args:
            draws: The trial's own, which all policies and budgets share.

        Returns:
            Any pytree. The methods below get it as `instance`.
        """
        return None

    @abstractmethod
    def context(self, instance: State, draws: Draws) -> State:
        """Draw this round's context, as any pytree.

        Args:
            instance: From `instance`.
            draws: This round's. Use a stream name of your own for each draw.
        """

    @abstractmethod
    def features(self, instance: State, context: State) -> Array:
        """What the policy is shown, `[n_arms, d]`.

        Args:
            instance: From `instance`.
            context: From `context`.
        """

    @abstractmethod
    def mean(self, instance: State, context: State, arm: Array) -> Array:
        """The arm's mean reward and costs, `[1 + K]`.

        Args:
            instance: From `instance`.
            context: From `context`.
            arm: One integer, below `n_arms`.
        """

    def noise(self, draws: Draws) -> State:
        """Draw whatever `observe` needs in this round, as any pytree.

        Args:
            draws: This round's. The arm is not yet known, so all policies meet the same noise.
        """
        return None

    def observe(self, mean: Array, arm: Array, noise: State) -> Array:
        """The observed reward and costs, `[1 + K]`, whose expectation is `mean`.

        Args:
            mean: `[1 + K]`, from `mean`.
            arm: One integer, below `n_arms`.
            noise: From `noise`.
        """
        return mean

    def row(self, context: State) -> Array:
        """The context's row of the table, or -1 where there is no table."""
        return jnp.int32(-1)

    def support(self, instance: State) -> tuple[State, Array]:
        """All contexts, stacked, and their probabilities. Only the fluid value needs them.

        Args:
            instance: From `instance`.

        Returns:
            A context whose leaves have a first axis of length X, and `[X]` that sums to 1.
        """
        raise ValueError(
            f"env {type(self).__name__} has no support(), which the fluid value needs; "
            "define it, or sweep with regret=False"
        )

    def means(self, instance: State, context: State) -> Array:
        """`mean` for every arm, `[1 + K, n_arms]`."""
        arms = jnp.arange(self.spec.n_arms, dtype=jnp.int32)
        return jax.vmap(lambda arm: self.mean(instance, context, arm), out_axes=1)(arms)


class Oracle(ABC):
    """Learns the means of one or more targets, with bounds (AUPD, assumption 2).

    Attributes:
        with_shared_context: How it gets a model for each arm where all arms share their features.
            `"copied"` suits any oracle: each arm has a copy, which learns from that arm alone.
            `"split"` is faster: each copy is told of one arm only, and may get the other arms'
            samples with weight 0. `"whole"` is for an oracle that tells arms apart itself.
    """

    sees_means: ClassVar[bool] = False
    with_shared_context: ClassVar[str] = "copied"

    def check(self, task: Task) -> None:  # noqa: B027
        """Raise ValueError, from shapes alone, if this oracle cannot serve the task."""

    @abstractmethod
    def init(self, task: Task, draws: Draws) -> State:
        """The state before any data.

        Args:
            task: Its M targets are 1 + K, or 1 or K where a policy has a `cost_oracle`.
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

    def refit_rounds(self, horizon: int) -> tuple[int, ...]:
        """The numbers of rounds after which `refit` is due."""
        return ()

    def refit(self, task: Task, state: State, rounds: Array) -> State:
        """Costly work on the first `rounds` rounds, scheduled for live trials only.

        Args:
            task: As in `init`.
            state: The latest.
            rounds: One of `refit_rounds`, as a traced integer.

        Returns:
            The next state.
        """
        return state


class Policy(ABC):
    """Picks arms and learns from what they return. `policies.compose` builds one from parts."""

    @property
    def sees_means(self) -> bool:
        """Whether observations carry the true means."""
        return False

    def check(self, problem: Problem) -> None:  # noqa: B027
        """Raise ValueError, from shapes alone, if this policy cannot play the problem."""

    @abstractmethod
    def init(self, problem: Problem, draws: Draws) -> State:
        """The state before round 0, as any pytree whose shapes and dtypes then stay fixed.

        Args:
            problem: Its `budgets` are `[K]`. Every method gets the same one.
            draws: The trial's own.
        """

    @abstractmethod
    def decide(
        self, problem: Problem, state: State, observation: Observation, draws: Draws
    ) -> Decision:
        """Choose this round's arm.

        Args:
            problem: As in `init`.
            state: The latest.
            observation: Its `features` are `[n_arms, d]`, and `remaining` is `[K]`.
            draws: This round's.

        Returns:
            One arm below `n_actions`, with a `cost_estimate` of `[K]`.
        """

    @abstractmethod
    def update(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> State:
        """Learn from the round, once its reward and its costs have arrived. A skipped one has none.

        Args:
            problem: As in `init`.
            state: The latest, which without delays is the one that `decide` got.
            observation: What `decide` got, so this round's cost is not yet taken from `remaining`.
            decision: What `decide` returned.
            feedback: One `reward` and a `cost` of `[K]`; both are 0 for the null arm.

        Returns:
            The next state.
        """

    def prices(self, problem: Problem, state: State) -> Array:
        """Reward per unit of each resource, `[K]`, for the record."""
        return jnp.zeros_like(problem.budgets)

    def queue(self, problem: Problem, state: State) -> Array:
        """The virtual queue `[K]`, for the record. A policy without one reports its prices."""
        return self.prices(problem, state)

    def queue_law(self, problem: Problem) -> QueueLaw | None:
        """The recursion that `invariants.check` should hold the queue to, if any."""
        return None

    def refit_rounds(self, problem: Problem) -> tuple[int, ...]:
        """The numbers of rounds after which `refit` is due."""
        return ()

    def refit(self, problem: Problem, state: State, rounds: Array) -> State:
        """Costly work, scheduled for live trials only.

        Args:
            problem: As in `init`.
            state: The latest.
            rounds: One of `refit_rounds`, as a traced integer.

        Returns:
            The next state.
        """
        return state
