"""A run as three functions for the kernel: to start, to play a chunk of rounds, and to refit."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.arrays import abstract, cast_like, take
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.protocols.environment import reacts
from cbwk_jax.engine.job import Rules
from cbwk_jax.engine.reacting import fixed_instance
from cbwk_jax.engine.results import Outcome, Totals, Trace
from cbwk_jax.engine.round import (
    TrialInputs,
    TrialState,
    begin_in,
    play_context,
    play_round,
    promised_law,
)
from cbwk_jax.engine.segments import (
    Schedule,
    between_rounds,
    flag_nan_state,
    schedule,
    spending,
    totals,
    with_settled_types,
)
from cbwk_jax.runners.cpu.stages import Stage, cached_like_jit, stacked
from cbwk_jax.types import Environment, Policy, Problem, State, component


@component
class Run:
    """What one trial of one policy at one budget is given."""

    env: Environment
    policy: Policy
    budgets: Array
    seed: Array
    trial: Array

    def problem(self, rules: Rules) -> Problem:
        return rules.problem(self.env, self.budgets)

    def inputs(self, instance: State) -> TrialInputs:
        return TrialInputs(self.budgets, Draws.for_trial(self.seed, self.trial), instance)


Carry = tuple[TrialState, Totals, Trace | None]


@partial(jax.jit, static_argnums=1)
def opening(run: Run, rules: Rules) -> Any:
    draws, problem = Draws.for_trial(run.seed, run.trial), run.problem(rules)
    trial = begin_in(run.env, run.policy, problem, draws, jnp.bool_(True))
    return trial, fixed_instance(run.env, draws), promised_law(run.policy, problem)


def _start(like: Any, run: Run, rules: Rules) -> Any:
    return cast_like(opening(run, rules), like)


def _context(run: Run, instance: State, t: Array) -> State:
    """The context, if it can be drawn before its round."""
    if reacts(run.env):
        return None
    return run.env.context(instance, Draws.for_trial(run.seed, run.trial).at(t))


@partial(jax.jit, static_argnums=5)
def _round(
    run: Run, instance: State, trial: TrialState, t: Array, context: State, rules: Rules
) -> Any:
    round = run.env, run.policy, run.inputs(instance), trial, t, rules
    return play_round(*round) if reacts(run.env) else play_context(*round, context)


def _totals(run: Run, instance: State, trial: TrialState, rules: Rules) -> Totals:
    return totals(run.env, run.inputs(instance), trial, rules)


def shapes_of(run: Run, rules: Rules) -> tuple[TrialState, Trace | None, State, Any]:
    """The shapes of a run's state, trace, instance and `QueueLaw`."""
    trial, instance, law = opening.eval_shape(run, rules)
    context = jax.eval_shape(_context, run, instance, t := abstract(np.int32(0)))
    after, row = _round.eval_shape(run, instance, trial, t, context, rules)
    trace = stacked((rules.horizon,), row) if rules.trace else None
    return jax.eval_shape(with_settled_types, trial, after), trace, instance, law


def _each_round(step: Any, draw: Any, n_ahead: int, start: Array, end: Array, carry: Any) -> Any:
    """Call `step(t, draw(t), carry)` in each round. Drawing ahead overlaps waits for memory."""
    if n_ahead == 1:
        return lax.fori_loop(start, end, lambda t, carry: step(t, draw(t), carry), carry)

    def batch(place: Any) -> Any:
        first, until = place[0], jnp.minimum(place[0] + n_ahead, end)
        drawn = jax.vmap(draw)(jnp.minimum(first + jnp.arange(n_ahead, dtype=first.dtype), end - 1))
        drawn = lax.optimization_barrier(drawn)  # or each read would move into its own round

        def one(t: Array, carry: Any) -> Any:
            return step(t, jax.tree.map(lambda x: take(x, t - first), drawn), carry)

        return until, lax.fori_loop(first, until, one, place[1])

    return lax.while_loop(lambda place: place[0] < end, batch, (start, carry))[1]


def _advance(carry: Carry, run: Run, instance: State, chunk: Array, rules: Rules) -> Carry:
    """Play from round `chunk[0]` up to `chunk[1]`. The first of them is in segment `chunk[2]`."""
    points, _, ends = schedule(run.policy, run.problem(rules))
    put = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
    draw = partial(_context, run, instance)

    def step(t: Array, context: State, carry: Any) -> Any:
        trial, row = _round(run, instance, carry[0], t, context, rules)
        return trial, carry[1] and jax.tree.map(partial(put, index=t), carry[1], row)

    def segment(place: Any) -> Any:
        t, i, (trial, curve, trace) = place
        end, point = jnp.asarray(np.stack([ends, points.searchsorted(ends)], 1), jnp.int32)[i]
        until = jnp.minimum(end, chunk[1])
        trial, trace = _each_round(step, draw, run.env.contexts_ahead, t, until, (trial, trace))
        trial = flag_nan_state(trial, due=until == end)
        curve = jax.tree.map(partial(put, index=point), curve, _totals(run, instance, trial, rules))
        return until, i + 1, (trial, curve, trace)

    start = chunk[0], chunk[2], carry
    return lax.while_loop(lambda place: place[0] < chunk[1], segment, start)[2]


def _refit(state: State, run: Run, trial: TrialState, rounds: Array, rules: Rules) -> State:
    refitted = between_rounds(run.policy, run.problem(rules), state, trial, rounds, rules.stop)
    return cast_like(refitted, state)


@dataclass(frozen=True)
class Stages:
    """A run's three functions. `advance` must be a kernel, and the others may fall back on XLA."""

    start: Stage
    advance: Stage
    refit: Stage | None
    schedule: Schedule
    rules: Rules
    verified: set[int] = field(default_factory=set)  # the numbers of lanes that passed `verify`

    @staticmethod
    @cached_like_jit
    def of(run: Run, rules: Rules) -> Stages:
        """Build them from a run's shapes. Raise `Unsupported` if the round cannot be a kernel."""
        found: list[Schedule] = []
        jax.eval_shape(lambda run: found.append(schedule(run.policy, run.problem(rules))), run)
        (times,) = found
        t, chunk = abstract((np.int32(0), np.zeros(3, np.int32)))
        trial, trace, instance, law = shapes_of(run, rules)
        point = jax.eval_shape(partial(_totals, rules=rules), run, instance, trial)
        carry = trial, stacked(times.points.shape, point), trace
        advance = Stage(partial(_advance, rules=rules), carry, run, instance, chunk).as_kernel()
        start = Stage(partial(_start, rules=rules), (trial, instance, law), run)
        refit = None
        if times.pauses:
            refit = Stage(partial(_refit, rules=rules), trial.state, run, spending(trial), t)
        return Stages(start, advance, refit, times, rules)

    @property
    def calls_xla(self) -> bool:
        return bool(self.start.refusal or (self.refit and self.refit.refusal))

    def outcome(self) -> Outcome:
        """The shapes of one run's results."""
        (trial, curve, trace), law = self.advance.results, self.start.results[2]
        ledger = trial.ledger
        return Outcome(curve, ledger.rounds, trial.pulls, ledger.finite, law, trace)
