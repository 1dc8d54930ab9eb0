"""The scan: XLA plays blocks of trials, as a scan over segments of rounds around a `vmap`.

The round number is never batched, so a refit runs only when it is due, and a segment is skipped
once the whole block has stopped.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.draws import Draws
from cbwk_jax.engine.job import Job, Rules
from cbwk_jax.engine.reacting import fixed_instance
from cbwk_jax.engine.results import Outcome, Totals, Trace
from cbwk_jax.engine.round import TrialInputs, TrialState, begin_in, play_round, promised_law
from cbwk_jax.engine.segments import (
    Schedule,
    between_rounds,
    flag_nan_state,
    schedule,
    spending,
    totals,
)
from cbwk_jax.runners import devices as placing
from cbwk_jax.types import Environment, Policy, State

Carry = tuple[TrialState, Trace | None]
# Takes what stays fixed through one trial, and the policy's state. Returns the new state.
Refit = Callable[[Any, State], State]
# Reduces results on the device. It takes the outcome, the trials' positions, which are wanted, the
# caller's `given` and the horizon. It returns what to keep for each trial, and for the device.
Condense = Callable[[Outcome, Array, Array, Any, int], tuple[Any, Any]]


class ScanConfig(NamedTuple):
    """A block's class and most runs, and for a GPU the bytes for refits and any kernel."""

    kind: type[Block]
    block: int
    refit_room: int = 0
    kernel: Any = None


@dataclass(frozen=True)
class Block:
    """Runs that are played side by side. Every result has the block as its first axis."""

    env: Environment
    policy: Policy
    inputs: TrialInputs
    rules: Rules
    config: ScanConfig

    round_axis: ClassVar[int] = 0  # the trace's axis of rounds, while it is being written

    @property
    def schedule(self) -> Schedule:
        return schedule(self.policy, self.rules.problem(self.env, self.inputs.budgets[0]))

    def ends(self) -> np.ndarray:
        return self.schedule.ends

    def each(self, function: Any, *varying: Any) -> Any:
        """`function(policy, inputs, ...)` for each run."""
        axes = (0 if self.rules.stacked else None, 0, *[0] * len(varying))
        return jax.vmap(function, axes)(self.policy, self.inputs, *varying)

    def opening(self, live: Array) -> TrialState:
        def one(policy: Policy, inputs: TrialInputs, live: Array) -> TrialState:
            problem = self.rules.problem(self.env, inputs.budgets)
            return begin_in(self.env, policy, problem, inputs.draws, live)

        return self.each(one, live)

    def round(self, trial: TrialState, t: Any) -> tuple[TrialState, Trace]:
        return self.each(partial(play_round, self.env, t=t, rules=self.rules), trial)

    def empty_trace(self, trial: TrialState, n: int) -> Trace:
        _, row = jax.eval_shape(self.round, trial, jnp.int32(0))
        axis = self.round_axis
        return jax.tree.map(
            lambda x: jnp.zeros((*x.shape[:axis], n, *x.shape[axis:]), x.dtype), row
        )

    def step(self, t: Array, carry: Carry) -> Carry:
        trial, row = self.round(carry[0], t)
        if not self.rules.trace:
            return trial, None
        write = partial(lax.dynamic_update_index_in_dim, index=t, axis=self.round_axis)
        return trial, jax.tree.map(write, carry[1], row)

    def rounds(self, carry: Carry, start: Array, end: Array) -> Carry:
        return lax.fori_loop(start, end, self.step, carry)

    def refit_each(self, refit: Refit, fixed: Any, states: State, waiting: Array) -> State:
        """Refit one trial at a time, so that stopped ones cost nothing."""
        waiting_first = jnp.argsort(~waiting)

        def refit_next(i: Array, states: State) -> State:
            own, old = jax.tree.map(lambda x: x[waiting_first[i]], (fixed, states))
            return jax.tree.map(
                lambda all, old, new: all if new is old else all.at[waiting_first[i]].set(new),
                states,
                old,
                refit(own, old),
            )

        return lax.fori_loop(0, waiting.sum(), refit_next, states)

    def refit(self, trial: TrialState, rounds: Array, due: Array) -> TrialState:
        def one(fixed: tuple[Any, Array, TrialState], state: State) -> State:
            policy = fixed[0] if self.rules.stacked else self.policy
            problem = self.rules.problem(self.env, fixed[1])
            return between_rounds(policy, problem, state, fixed[2], rounds, self.rules.stop)

        fixed = self.policy if self.rules.stacked else None, self.inputs.budgets, spending(trial)
        waiting = trial.ledger.live & due
        return replace(trial, state=self.refit_each(one, fixed, trial.state, waiting))

    def segment(self, carry: Carry, bounds: Any, refits: bool) -> tuple[Carry, Totals]:
        start, end, is_checked, is_refitted = bounds
        if not self.rules.outlasts_stop(self.env):
            end = jnp.where(_any_across_vmaps(carry[0].ledger.live), end, start)
        trial, trace = self.rounds(carry, start, end)
        trial = jax.vmap(flag_nan_state, (0, None))(trial, is_checked)
        if refits:
            trial = self.refit(trial, end, is_refitted)
        return (trial, trace), jax.vmap(partial(totals, self.env, rules=self.rules))(
            self.inputs, trial
        )

    def play(self, live: Array) -> Outcome:
        rules, trial = self.rules, self.opening(live)
        trace = self.empty_trace(trial, rules.horizon) if rules.trace else None
        (points, refits, checked), ends = self.schedule, self.ends()
        starts = np.concatenate([np.zeros(1, np.int32), ends[:-1]])
        (trial, trace), records = lax.scan(
            partial(self.segment, refits=bool(refits)),
            (trial, trace),
            (starts, ends, np.isin(ends, checked), np.isin(ends, refits)),
        )
        ledger = trial.ledger

        def law(policy: Policy, own: TrialInputs) -> Any:
            return promised_law(policy, rules.problem(self.env, own.budgets))

        def as_curve(rows: Array) -> Array:
            rows = jnp.moveaxis(rows[np.isin(ends, points)], 0, 1)
            return jnp.where(jnp.expand_dims(ledger.finite, range(1, rows.ndim)), rows, jnp.nan)

        return Outcome(
            jax.tree.map(as_curve, records),
            ledger.rounds,
            trial.pulls,
            ledger.finite,
            self.each(law),
            jax.tree.map(lambda rows: jnp.moveaxis(rows, self.round_axis, 1), trace),
        )


@jax.custom_batching.custom_vmap
def _any_across_vmaps(flags: Array) -> Array:
    """`flags.any()`, taken over a caller's `vmap` as well, which keeps the round unbatched."""
    return flags.any()


@_any_across_vmaps.def_vmap
def _any_batched(size: int, batched: Any, flags: Array) -> tuple[Array, bool]:
    return _any_across_vmaps(flags), False


def _whole(outcome: Outcome, *_: Any) -> tuple[Outcome, None]:
    return outcome, None


def simulate(
    job: Job,
    policy: Policy,
    n_wanted: int,
    rules: Rules,
    config: ScanConfig,
    devices: Sequence[Any],
    condense: Condense = _whole,
    given: Any = None,
) -> tuple[Any, Any]:
    """What `condense` keeps of the first `n_wanted` trials and of each device.

    Both are `[variant, budget, trial or device, ...]`. The job's other trials are padding, and
    start out stopped. Every device gets its part of the padding, so that a short batch takes less
    time than a full one.
    """
    room, each = (-(-n // len(devices)) for n in (job.n_trials, n_wanted))
    inputs = job, policy, np.int32(n_wanted), np.int32(each), given
    by_trial, by_device = placing.spread(
        _play_share, inputs, (rules, config, condense), job.n_trials, tuple(devices)
    )
    device, place = np.divmod(np.arange(n_wanted), each)
    wanted = slice(n_wanted) if each == room else device * room + place
    return jax.tree.map(lambda x: x[:, :, wanted], by_trial), by_device


def _play_share(inputs: Any, slots: Array, options: tuple[Rules, ScanConfig, Condense]) -> Any:
    """Play one device's trials, for every variant and budget, a block at a time."""
    (job, policy, n_wanted, each, given), (rules, config, condense) = inputs, options
    trials = slots // len(slots) * each + slots % len(slots)
    is_wanted = (slots % len(slots) < each) & (trials < n_wanted)
    n_variants = len(jax.tree.leaves(policy)[0]) if rules.stacked else 1
    shape = (n_variants, len(job.budgets), len(trials))
    n_runs = math.prod(shape)
    n_blocks = -(-n_runs // config.block)
    block = max(-(-n_runs // n_blocks), 2)  # in a block of one, XLA copies histories every round

    def play(runs: Array) -> Outcome:
        # Neighbouring runs share a budget, so they tend to stop together.
        variant, budget, position = jnp.unravel_index(runs, shape)
        numbers = job.first_trial + trials[position].astype(jnp.uint32)
        # If XLA sees that the numbers are equal, it simplifies the cipher until it logs an error.
        numbers = lax.optimization_barrier(numbers)
        draws = jax.vmap(Draws.for_trial, (None, 0))(job.seed, numbers)
        own = TrialInputs(
            job.budgets[budget], draws, jax.vmap(partial(fixed_instance, job.env))(draws)
        )
        policies = jax.tree.map(lambda x: x[variant], policy) if rules.stacked else policy
        live = (runs < n_runs) & is_wanted[position]
        return config.kind(job.env, policies, own, rules, config).play(live)

    outcome = lax.map(play, jnp.arange(n_blocks * block, dtype=jnp.int32).reshape(n_blocks, block))
    outcome = jax.tree.map(
        lambda x: x.reshape(-1, *x.shape[2:])[:n_runs].reshape(shape + x.shape[2:]), outcome
    )
    return condense(outcome, trials, is_wanted, given, rules.horizon)
