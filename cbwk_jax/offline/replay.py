"""Rejection replay (Li et al. 2011; Dudík et al. 2012), which is unbiased for policies that learn.

A row is accepted with probability c/p if the policy picks its arm. Every context then has the same
chance c, so the accepted rows are distributed as the policy's own run would be.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.arrays import abstract, take
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.summaries import half_width
from cbwk_jax.data.logs import Log
from cbwk_jax.engine.in_place import blank, bound, on_host
from cbwk_jax.engine.round import TrialState, absorb, begin, remaining
from cbwk_jax.engine.segments import between_rounds, flag_nan_state, schedule, with_settled_types
from cbwk_jax.engine.steps import decide
from cbwk_jax.offline.estimates import INVALID, Answer, Contexts, UnanswerableError, weights_fault
from cbwk_jax.types import Decision, Observation, Policy, Problem, component

FEWEST_RUNS = 3  # that the log must hold side by side
_ENOUGH_RUNS = 100  # over all shuffles, for a steady mean and spread


@component
class Rows:
    """The first `end` of the `order` are those that a coin kept, with probability c/p.

    The null arm's outcome is known in any row, so it takes those that it `may_pass`, with c.
    """

    contexts: Contexts
    arms: Array
    outcomes: Array
    order: Array
    may_pass: Array
    end: Array


@component
class Position:
    """A run at a `cursor` in the rows' order. It has `asked` for some arms, accepted or not."""

    cursor: Array
    round: Array
    asked: Array
    current: TrialState | None = None


@component
class Run:
    policy: Policy
    problem: Problem
    rows: Rows
    seed: Array
    trial: Array
    until: Array
    position: Position


def _start(run: Run) -> Run:
    draws = Draws.for_trial(run.seed, run.trial)
    trial = begin(run.policy, run.problem, draws, "strict", jnp.bool_(True))
    return replace(run, position=replace(run.position, current=trial, round=jnp.int32(0)))


def _round(run: Run, position: Position) -> Position:
    """A cursor past the end marks a run that the rows did not last for."""
    policy, problem, rows, trial = run.policy, run.problem, run.rows, position.current
    assert trial
    n_arms, left = problem.spec.n_arms, remaining(problem, trial, position.round)
    draws = Draws.for_trial(run.seed, run.trial).at(position.round)

    def seen_at(cursor: Array) -> Observation:
        return rows.contexts.observation(
            policy, problem.spec, take(rows.order, cursor), position.round, left
        )

    def attempt(search: Any) -> Any:
        _, cursor, asked, _ = search
        own = decide(policy, problem, trial.state, seen_at(cursor), draws)
        arm, logged = jnp.asarray(own.arm, jnp.int32), take(rows.arms, take(rows.order, cursor))
        is_real = (arm >= 0) & (arm < n_arms)  # a bad arm is for the ledger to flag
        found = jnp.where(is_real, arm == logged, take(rows.may_pass, cursor))
        own = replace(jax.tree.map(lambda x: jnp.asarray(x, float), own), arm=arm)
        return found, cursor + 1, asked | (jnp.arange(n_arms) == arm), own

    none = Decision(jnp.int32(0), jnp.zeros(()), jnp.zeros_like(left), jnp.zeros(()))
    found, cursor, asked, decision = lax.while_loop(
        lambda search: ~search[0] & (search[1] < rows.end),
        attempt,
        (jnp.bool_(False), position.cursor, position.asked, none),
    )
    values = (decision.arm < n_arms) * take(rows.outcomes, take(rows.order, cursor - 1))
    seen = seen_at(cursor - 1), decision, values, values
    after, *_ = absorb(policy, problem, trial, *seen, draws, "strict")
    return Position(cursor + ~found, position.round + 1, asked, after)


def _play(run: Run) -> Run:
    def goes_on(position: Any) -> Array:
        has_rows = position.cursor < run.rows.end
        return position.current.ledger.live & (position.round < run.until) & has_rows

    position: Any = lax.while_loop(goes_on, partial(_round, run), run.position)
    return replace(run, position=replace(position, current=flag_nan_state(position.current)))


def _refit(run: Run) -> Run:
    position: Any = run.position
    state = between_rounds(
        run.policy, run.problem, position.current.state, position.current, position.round, "strict"
    )
    return replace(run, position=replace(position, current=replace(position.current, state=state)))


@jax.jit
def _later_position(run: Run) -> Any:
    """It is jitted for its cache of shapes, and never run."""
    first: Any = _start(run).position
    return with_settled_types(first, _round(run, first))  # type: ignore[arg-type]


def _runner(run: Any) -> Callable[[], bool]:
    """A function that plays one run from the cursor on, and returns whether the rows lasted."""
    position, horizon, refits = (
        run.position,
        run.problem.horizon,
        schedule(run.policy, run.problem).pauses,
    )
    start, play, ledger = bound(_start, run), bound(_play, run), position.current.ledger
    refit = bound(_refit, run) if refits else None

    def one() -> bool:
        start()
        for pause in (*refits, horizon):
            run.until[...] = pause
            play()
            if not (refit and ledger.live and position.round == pause < horizon):
                break
            refit()
        if position.cursor > run.rows.end:
            return False
        if not ledger.finite:
            raise UnanswerableError(INVALID)
        return not ledger.live or position.round == horizon

    return one


def _arm_limits(log: Log) -> tuple[np.ndarray, list[str]]:
    """Each arm's least probability; or 0, and why the log cannot speak for it."""
    floors, faults = np.zeros(log.spec.n_arms), []
    for arm, name in enumerate(log.spec.arm_names or ()):
        is_own, offered = log.arms == arm, 1.0 if log.available is None else log.available[:, arm]
        fault = f"the log never tried {name!r}"
        if is_own.any():
            fault = weights_fault(is_own / log.probabilities, offered, repr(name))
        floors[arm] = 0.0 if fault else log.probabilities[is_own].min()
        faults.append(fault)
    return floors, faults


class Replay:
    def __init__(self, log: Log, seed: int) -> None:
        n, self._seed, self._probabilities = len(log.arms), seed, log.probabilities
        self._floors, self._faults = _arm_limits(log)
        own: Any = log.arms, log.outcomes, np.zeros(n, np.int32), np.zeros(n, bool), np.int32(0)
        self._rows = on_host(Rows(Contexts.of(log), *own))

    def __call__(self, policy: Policy, problem: Problem) -> Answer:
        """c is the least probability of any arm that the policy asks for."""
        word, zero, asked = np.uint32(self._seed), np.int32(0), np.zeros(len(self._floors), bool)
        fields: Any = policy, problem, None, word, word, zero, Position(zero, zero, asked)  # type: ignore[arg-type]
        run = replace(on_host(Run(*fields)), rows=self._rows)
        run = replace(run, position=blank(_later_position.eval_shape(abstract(run))))
        play, needed = _runner(run), FEWEST_RUNS * problem.horizon
        rate, totals = self._floors.max() or self._probabilities.min(), None
        while totals is None:
            if (n := int(len(self._probabilities) * rate)) < needed:
                raise UnanswerableError(
                    f"replay accepts about {n:,} rows, at the logger's least probability of "
                    f"{rate:.3g}; {FEWEST_RUNS} runs of horizon={problem.horizon} need {needed:,}"
                )
            totals, shuffles = self._runs(run, rate, play)
            for arm in np.flatnonzero(run.position.asked & (self._floors == 0)):
                raise UnanswerableError(self._faults[arm])
            rate = self._floors[run.position.asked].min(initial=rate)
        # Shuffles share their rows, so they steady the estimate but do not narrow its interval.
        apart, (reward, *spent, rounds) = max(len(totals) / shuffles, 2), totals.mean(axis=0)
        spread = totals[:, 0].std(ddof=1) * np.sqrt(apart / (apart - 1 + 1 / shuffles))
        return Answer(reward, half_width(spread, apart), np.array(spent), rounds, n)

    def _shuffle(self, rate: float, random: np.random.RandomState) -> None:
        rows, coins = self._rows, random.rand(len(self._probabilities))
        kept = random.permutation(np.flatnonzero(coins * self._probabilities < rate))
        rows.order[: len(kept)], rows.may_pass[: len(kept)] = kept, coins[kept] < rate
        rows.end[...] = len(kept)

    def _runs(self, run: Any, rate: float, play: Callable[[], bool]) -> tuple[Any, int]:
        """Each run's totals and rounds, and the shuffles; or None if it asks for a rarer arm."""
        position, end, is_rarer = run.position, run.rows.end, self._floors < rate
        ledger, share = position.current.ledger, run.problem.horizon / (len(run.rows.arms) * rate)
        random, totals = np.random.RandomState(self._seed), list[Any]()
        for shuffles in range(1, 2 * _ENOUGH_RUNS):
            self._shuffle(rate, random)
            position.cursor[...] = 0
            # A run begins only if the rows should last, or short ones would be kept more often.
            while position.cursor < end and (
                not position.cursor or position.cursor <= (1 - share) * end
            ):
                run.trial[...] = len(totals)
                if play():
                    totals.append([*ledger.sums.value, ledger.rounds.item()])
                if (position.asked & is_rarer).any():
                    return None, 0
            if len(totals) >= _ENOUGH_RUNS:
                return np.array(totals, float), shuffles
        raise UnanswerableError(f"the log's rows do not last for horizon={run.problem.horizon}")
