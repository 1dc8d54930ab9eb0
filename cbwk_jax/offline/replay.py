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
from cbwk_jax.engine.round import TrialState, absorb, act, begin, remaining
from cbwk_jax.engine.segments import flag_nan_state, schedule, with_settled_types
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
class Place:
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
    place: Place


def _start(run: Run) -> Run:
    draws = Draws.for_trial(run.seed, run.trial)
    trial = begin(run.policy, run.problem, draws, "strict", jnp.bool_(True))
    return replace(run, place=replace(run.place, current=trial, round=jnp.int32(0)))


def _round(run: Run, place: Place) -> Place:
    """A cursor past the end marks a run that the rows did not last for."""
    policy, problem, rows, trial = run.policy, run.problem, run.rows, place.current
    assert trial
    n_arms, left = problem.spec.n_arms, remaining(problem, trial, place.round)
    draws = Draws.for_trial(run.seed, run.trial).at(place.round)

    def seen_at(cursor: Array) -> Observation:
        return rows.contexts.observation(problem.spec, take(rows.order, cursor), place.round, left)

    def attempt(search: Any) -> Any:
        _, cursor, asked, _ = search
        own = act(policy, problem, trial, seen_at(cursor), draws)
        arm, logged = jnp.asarray(own.arm, jnp.int32), take(rows.arms, take(rows.order, cursor))
        is_real = (arm >= 0) & (arm < n_arms)  # a bad arm is for the ledger to flag
        found = jnp.where(is_real, arm == logged, take(rows.may_pass, cursor))
        own = replace(jax.tree.map(lambda x: jnp.asarray(x, float), own), arm=arm)
        return found, cursor + 1, asked | (jnp.arange(n_arms) == arm), own

    none = Decision(jnp.int32(0), jnp.zeros(()), jnp.zeros_like(left), jnp.zeros(()))
    found, cursor, asked, decision = lax.while_loop(
        lambda search: ~search[0] & (search[1] < rows.end),
        attempt,
        (jnp.bool_(False), place.cursor, place.asked, none),
    )
    values = (decision.arm < n_arms) * take(rows.outcomes, take(rows.order, cursor - 1))
    seen = seen_at(cursor - 1), decision, values, values
    after, *_ = absorb(policy, problem, trial, *seen, draws, "strict")
    return Place(cursor + ~found, place.round + 1, asked, after)


def _play(run: Run) -> Run:
    def goes_on(place: Any) -> Array:
        has_rows = place.cursor < run.rows.end
        return place.current.ledger.live & (place.round < run.until) & has_rows

    place: Any = lax.while_loop(goes_on, partial(_round, run), run.place)
    return replace(run, place=replace(place, current=flag_nan_state(place.current)))


def _refit(run: Run) -> Run:
    place: Any = run.place
    state = run.policy.refit(run.problem, place.current.state, place.round)
    return replace(run, place=replace(place, current=replace(place.current, state=state)))


@jax.jit
def _later_place(run: Run) -> Any:
    """It is jitted for its cache of shapes, and never run."""
    first: Any = _start(run).place
    return with_settled_types(first, _round(run, first))  # type: ignore[arg-type]


def _player(run: Any) -> Callable[[], bool]:
    """What plays one run from the cursor on, and says whether the rows lasted."""
    place, horizon, refits = (
        run.place,
        run.problem.horizon,
        schedule(run.policy, run.problem).refits,
    )
    start, play, ledger = bound(_start, run), bound(_play, run), place.current.ledger
    refit = bound(_refit, run) if refits else None

    def one() -> bool:
        start()
        for pause in (*refits, horizon):
            run.until[...] = pause
            play()
            if not (refit and ledger.live and place.round == pause < horizon):
                break
            refit()
        if place.cursor > run.rows.end:
            return False
        if not ledger.finite:
            raise UnanswerableError(INVALID)
        return not ledger.live or place.round == horizon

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
        fields: Any = policy, problem, None, word, word, zero, Place(zero, zero, asked)  # type: ignore[arg-type]
        run = replace(on_host(Run(*fields)), rows=self._rows)
        run = replace(run, place=blank(_later_place.eval_shape(abstract(run))))
        play, needed = _player(run), FEWEST_RUNS * problem.horizon
        rate, totals = self._floors.max() or self._probabilities.min(), None
        while totals is None:
            if (n := int(len(self._probabilities) * rate)) < needed:
                raise UnanswerableError(
                    f"replay accepts about {n:,} rows, at the logger's least probability of "
                    f"{rate:.3g}; {FEWEST_RUNS} runs of horizon={problem.horizon} need {needed:,}"
                )
            totals, shuffles = self._runs(run, rate, play)
            for arm in np.flatnonzero(run.place.asked & (self._floors == 0)):
                raise UnanswerableError(self._faults[arm])
            rate = self._floors[run.place.asked].min(initial=rate)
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
        place, end, is_rarer = run.place, run.rows.end, self._floors < rate
        ledger, share = place.current.ledger, run.problem.horizon / (len(run.rows.arms) * rate)
        random, totals = np.random.RandomState(self._seed), list[Any]()
        for shuffles in range(1, 2 * _ENOUGH_RUNS):
            self._shuffle(rate, random)
            place.cursor[...] = 0
            # A run begins only if the rows should last, or short ones would be kept more often.
            while place.cursor < end and (not place.cursor or place.cursor <= (1 - share) * end):
                run.trial[...] = len(totals)
                if play():
                    totals.append([*ledger.sums.value, ledger.rounds.item()])
                if (place.asked & is_rarer).any():
                    return None, 0
            if len(totals) >= _ENOUGH_RUNS:
                return np.array(totals, float), shuffles
        raise UnanswerableError(f"the log's rows do not last for horizon={run.problem.horizon}")
