"""Playing one round at a time, from the user's own loop."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import cast_like, select
from cbwk_jax.core.draws import Draws
from cbwk_jax.engine.job import Rules, checked_job, one_budget
from cbwk_jax.engine.ledger import STOPS
from cbwk_jax.engine.reacting import fixed_instance
from cbwk_jax.engine.results import Trace
from cbwk_jax.engine.round import (
    TrialInputs,
    TrialState,
    begin_in,
    in_its_period,
    observe,
    play_context,
    remaining,
    world_of,
)
from cbwk_jax.engine.segments import flag_nan_state
from cbwk_jax.types import (
    Decision,
    Environment,
    Observation,
    Policy,
    Problem,
    State,
    component,
    static,
)


@component
class _Given(Policy):
    """A policy that plays the caller's arm, so that `step` can use the engines' own round."""

    arm: Array
    sees_means: bool = static(default=False)

    sees_row = True

    def init(self, problem: Problem, draws: Draws) -> None:
        return None

    def decide(self, problem: Problem, *round: Any, **named: Any) -> Decision:
        return Decision(self.arm, jnp.zeros(()), jnp.zeros_like(problem.budgets), jnp.ones(()))

    def update(self, *round: Any, **named: Any) -> None:
        return None


@component
class SimulatorState:
    """The state of a trial between two steps.

    Attributes:
        round: The round that the next `step` plays.
        context: That round's context.
    """

    round: Array
    context: State
    inputs: TrialInputs
    trial: TrialState

    @property
    def draws(self) -> Draws:
        """This round's random numbers, as `run_trials` would give them to a policy."""
        return self.inputs.draws.at(self.round)

    @property
    def reward(self) -> Array:
        """The sum of the mean rewards of the rounds paid for, as in `Trials`."""
        return jnp.where(self.trial.ledger.finite, self.trial.ledger.reward, jnp.nan)

    @property
    def spent(self) -> Array:
        """`[K]`, the sum of their observed costs."""
        spent = self.trial.ledger.spent(len(self.inputs.budgets))
        return jnp.where(self.trial.ledger.finite, spent, jnp.nan)


@component
class Simulator:
    """What `simulator` returns. Its methods are pure, and work under `jit`, `vmap` and `scan`."""

    env: Environment
    budgets: Array
    rules: Rules = static()
    sees_means: bool = static()

    @property
    def problem(self) -> Problem:
        """The `Problem` to pass to a policy's methods."""
        return self.rules.problem(self.env, self.budgets)

    def _observe(self, state: SimulatorState) -> Observation:
        problem, t, viewer = self.problem, state.round, _Given(jnp.int32(0), self.sees_means)
        left = remaining(problem, in_its_period(problem, state.trial, t, self.rules.stop), t)
        env, instance = world_of(self.env, state.inputs, state.trial, self.rules)
        return observe(env, viewer, instance, state.context, t, left)

    def _context(self, inputs: TrialInputs, trial: TrialState, t: Any) -> State:
        env, instance = world_of(self.env, inputs, trial, self.rules)
        return env.context(instance, inputs.draws.at(t))

    def reset(self, seed: Any = 0, trial: Any = 0) -> tuple[Observation, SimulatorState]:
        """Begin the trial that `run_trials` plays under this seed and number."""
        return self._reset(checks.word("seed", seed), checks.word("trial", trial))

    @jax.jit
    def _reset(self, seed: Array, number: Array) -> tuple[Observation, SimulatorState]:
        draws = Draws.for_trial(seed, number)
        inputs = TrialInputs(self.budgets, draws, fixed_instance(self.env, draws))
        trial = begin_in(self.env, _Given(jnp.int32(0)), self.problem, draws, jnp.bool_(True))
        state = SimulatorState(jnp.int32(0), self._context(inputs, trial, 0), inputs, trial)
        return self._observe(state), state

    @jax.jit
    def step(
        self, state: SimulatorState, arm: Array, next_context: State = None
    ) -> tuple[Observation, SimulatorState, Array, Array, Trace]:
        """Play one round. Once the trial is done, further steps earn and spend nothing.

        Args:
            state: From `reset`, or from the last step.
            arm: One integer. An arm that cannot be played ends the trial, with a reward of NaN.
            next_context: The next round's context, in place of the one that the environment would
                draw. For a table it is the number of a row.

        Returns:
            The next observation and state, the observed reward, whether the trial is done, and the
            round's `Trace`, which holds the observed costs in `cost_seen`.
        """
        if jnp.ndim(arm) or not jnp.issubdtype(jnp.result_type(arm), jnp.integer):
            raise ValueError(f"arm must be one integer, got {jax.typeof(arm)}")
        t, inputs, last = state.round, state.inputs, self.rules.horizon - 1
        trial, row = play_context(
            self.env, _Given(arm), inputs, state.trial, t, self.rules, state.context
        )
        if trial.instance is not None:  # a world that reacts stands still once the trial is done
            instance = select(state.trial.ledger.live, trial.instance, state.trial.instance)
            trial = flag_nan_state(replace(trial, instance=instance))
        ledger = replace(trial.ledger, live=trial.ledger.live & (t < last))
        t = jnp.minimum(t + 1, last)
        context = self._context(inputs, trial, t)
        if next_context is not None:
            context = cast_like(next_context, context)
        state = SimulatorState(t, context, inputs, replace(trial, ledger=ledger))
        reward = jnp.where(ledger.finite, row.reward_seen, jnp.nan)
        return self._observe(state), state, reward, ~ledger.live, row


def simulator(
    env: Environment,
    horizon: int,
    budget: Any,
    *,
    stop: str = "strict",
    periods: int | None = None,
    carry_over: bool = False,
    sees_means: bool = False,
) -> Simulator:
    """An environment with its budgets, to play round by round with `reset` and `step`.

    Args:
        env: As in `run_trials`, like `horizon`, `stop`, `periods` and `carry_over`.
        budget: One amount, or one for each resource.
        sees_means: Put the true means in each observation.

    Examples:
        >>> import cbwk_jax as cb
        >>> game = cb.simulator(cb.envs.table(None, [[0.5]], [[[1.0]]]), horizon=10, budget=4)
        >>> observation, state = game.reset(seed=0)
        >>> observation, state, reward, done, row = game.step(state, 0)
        >>> reward.item(), observation.remaining.tolist(), done.item()
        (0.5, [3.0], False)
    """
    amounts = one_budget(budget, checks.kind("env", env, Environment, "envs.linear()").spec)
    job = checked_job(env, horizon, [amounts], 1, 0, 0, periods, carry_over)
    if job.env.spec.delays:
        raise ValueError(
            "step returns each outcome at once, so it cannot play a delayed env. Pass the env "
            "without its delays, and hold the outcomes back in your own loop"
        )
    rules = job.rules(checks.choice("stop", stop, STOPS))
    return Simulator(job.env, job.budgets[0], rules, bool(sees_means))
