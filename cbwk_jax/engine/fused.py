"""The kernel: the round compiled into a native loop, which the host drives a leg at a time.

Between legs, stopped runs give up their lanes, refits run, and Ctrl-C is noticed. Where the legs
end changes no result.
"""

from __future__ import annotations

import math
import threading
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.draws import Draws
from cbwk_jax.engine.job import Rules
from cbwk_jax.engine.results import Outcome, Totals, Trace
from cbwk_jax.engine.round import Progress, Setting, begin, play_round
from cbwk_jax.engine.stages import FEW, Column, Stage, abstract, cached_like_jit, even_blocks
from cbwk_jax.engine.stretches import Schedule, flag_nan_state, schedule, totals
from cbwk_jax.engine.threads import in_threads
from cbwk_jax.types import Environment, Policy, Problem, State, component

_LEG_SECONDS = 0.1
_SHORTEST_LEG = 32  # rounds, over which moving state into and out of the lanes costs little
_BLOCK = (2**27, 128)  # the most bytes and runs that a thread works on at once


@component
class Run:
    """What one trial of one policy at one budget is given."""

    env: Environment
    policy: Policy
    budgets: Array
    seed: Array
    trial: Array

    def setting(self, instance: State) -> Setting:
        return Setting(self.budgets, Draws.for_trial(self.seed, self.trial), instance)

    def problem(self, rules: Rules) -> Problem:
        return rules.problem(self.env, self.budgets)


Carry = tuple[Progress, Totals, Trace | None]


@partial(jax.jit, static_argnums=1)
def _opening(run: Run, rules: Rules) -> Any:
    instance = run.env.instance(run.setting(None).draws)
    progress = begin(run.env, run.policy, run.setting(instance), jnp.bool_(True), rules)
    return progress, instance, run.policy.queue_law(run.problem(rules))


def _start(like: Any, run: Run, rules: Rules) -> Any:
    return jax.tree.map(lambda x, like: x.astype(like.dtype), _opening(run, rules), like)


@partial(jax.jit, static_argnums=4)
def _round(run: Run, instance: State, progress: Progress, t: Array, rules: Rules) -> Any:
    return play_round(run.env, run.policy, run.setting(instance), progress, t, rules)


def _advance(carry: Carry, run: Run, instance: State, leg: Array, rules: Rules) -> Carry:
    """Play from round `leg[0]` up to `leg[1]`. The first of them is in stretch `leg[2]`."""
    points, _, ends = schedule(run.policy, run.problem(rules))
    put = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)

    def step(t: Array, carry: Any) -> Any:
        progress, row = _round(run, instance, carry[0], t, rules)
        return progress, carry[1] and jax.tree.map(partial(put, index=t), carry[1], row)

    def stretch(place: Any) -> Any:
        t, i, (progress, curve, trace) = place
        end, point = jnp.asarray(np.stack([ends, points.searchsorted(ends)], 1), jnp.int32)[i]
        until = jnp.minimum(end, leg[1])
        progress, trace = lax.fori_loop(t, until, step, (progress, trace))
        progress = flag_nan_state(progress, due=until == end)
        curve = jax.tree.map(partial(put, index=point), curve, totals(progress))
        return until, i + 1, (progress, curve, trace)

    return lax.while_loop(lambda place: place[0] < leg[1], stretch, (leg[0], leg[2], carry))[2]


def _refit(state: State, run: Run, rounds: Array, rules: Rules) -> State:
    refitted = run.policy.refit(run.problem(rules), state, rounds)
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), refitted, state)


def _stacked(n: int, tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((n, *x.shape), x.dtype), tree)


@dataclass(frozen=True)
class Stages:
    """A run's three functions. XLA can stand in for the first and the last."""

    start: Stage
    advance: Stage
    refit: Stage | None
    schedule: Schedule
    rules: Rules

    @staticmethod
    @cached_like_jit
    def of(run: Run, rules: Rules) -> Stages:
        """For a run of shapes. It raises `Unsupported` unless the round can be a kernel."""
        spec = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), run.env.spec)
        times = schedule(run.policy, Problem(spec, np.ones(spec.n_resources), rules.horizon))  # type: ignore[arg-type]
        t, leg = abstract((np.int32(0), np.zeros(3, np.int32)))
        progress, instance, law = _opening.eval_shape(run, rules)
        after, row = _round.eval_shape(run, instance, progress, t, rules)
        # As in a scan, a plain number in the first state takes the type that a round gives it.
        progress = jax.tree.map(lambda a, b: b if a.weak_type else a, progress, after)
        curve = _stacked(len(times.points), jax.eval_shape(totals, progress))
        carry = progress, curve, _stacked(rules.horizon, row) if rules.trace else None
        advance = Stage(partial(_advance, rules=rules), carry, run, instance, leg).as_kernel()
        start = Stage(partial(_start, rules=rules), (progress, instance, law), run)
        refit = (
            Stage(partial(_refit, rules=rules), progress.state, run, t) if times.refits else None
        )
        return Stages(start, advance, refit, times, rules)

    @property
    def calls_xla(self) -> bool:
        return bool(self.start.refusal or (self.refit and self.refit.refusal))

    def outcome(self) -> Outcome:
        """The shapes of one run's results."""
        (progress, curve, trace), law = self.advance.results, self.start.results[2]
        ledger = progress.ledger
        return Outcome(curve, ledger.rounds, progress.pulls, ledger.finite, law, trace)

    def play(self, runs: Any, grid: tuple[int, ...], n_bytes: int, n_threads: int) -> Outcome:
        """`runs` is a `Run` of columns over the grid, and each of its runs touches `n_bytes`."""
        n, (room, most) = math.prod(grid), _BLOCK
        outcome = jax.tree.map(partial(Column.empty, n), self.outcome())
        size = even_blocks(n, min(room // n_bytes, most), n_threads)
        # Every block gets its part of each budget, so that blocks take about as long.
        order = np.arange(n).reshape(-1, grid[-1]).T.ravel()
        blocks = [order[i : i + size] for i in range(0, n, size)]

        def work(block: np.ndarray, cancelled: threading.Event) -> None:
            own_runs, own_outcome = jax.tree.map(lambda c: c[block], (runs, outcome))
            self._play_block(own_runs, own_outcome, size, cancelled)

        in_threads(work, blocks, n_threads)
        return jax.tree.map(lambda c: c.array.reshape(grid + c.array.shape[1:]), outcome)

    def _play_block(self, runs: Any, outcome: Any, size: int, cancelled: threading.Event) -> None:
        rows, (points, refits, ends) = outcome.finite.rows, self.schedule
        live, leg, rounds = np.arange(len(rows)), np.zeros(3, np.int32), np.zeros((), np.int32)
        fresh = jax.tree.map(lambda x: Column.empty(size, x)[live], self.start.results[:2])
        progress, instance = fresh
        ledger = replace(progress.ledger, rounds=outcome.rounds, finite=outcome.finite)
        progress = replace(progress, ledger=ledger, pulls=outcome.pulls)
        curves = [column.array for column in jax.tree.leaves(outcome.curve)]

        self.start.bind(progress, instance, outcome.queue_law, runs)(live)
        advance = self.advance.bind(
            progress, outcome.curve, outcome.trace, runs, instance, Column(leg)
        )
        refit = self.refit and self.refit.bind(progress.state, runs, Column(rounds))
        t, affordable = 0, 1
        for pause in (*refits, self.rules.horizon):
            while t < pause and len(live) and not cancelled.is_set():
                end = min(pause, t + min(max(t // 8, _SHORTEST_LEG), affordable))
                leg[:], began = (t, end, ends.searchsorted(t, "right")), time.perf_counter()
                advance(live)
                affordable = 1 + int((end - t) * _LEG_SECONDS / (time.perf_counter() - began))
                t, going = end, ledger.live.array[live]
                if not (self.rules.trace or going.all()):  # a trace has unpaid rounds' contexts too
                    _stand_still(curves, rows[live[~going]], int(points.searchsorted(t)))
                    live = live[going]
            if refit and pause < self.rules.horizon:
                waiting, rounds[...] = live[ledger.live.array[live]], pause
                for i in range(0, len(waiting), FEW):
                    if not cancelled.is_set():
                        refit(waiting[i : i + FEW])
        for curve in curves:
            curve[rows[~outcome.finite.array[rows]]] = np.nan


def _stand_still(curves: list[np.ndarray], rows: np.ndarray, last_point: int) -> None:
    for curve in curves:
        curve[rows, last_point:] = curve[rows, last_point, None]
