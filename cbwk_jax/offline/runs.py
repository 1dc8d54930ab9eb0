"""Replaying any policy on a log: in each round, rows are shown until it picks a row's own arm."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.arrays import abstract, take
from cbwk_jax.core.draws import Draws
from cbwk_jax.data.logs.log import Log
from cbwk_jax.engine.ledger import allowance
from cbwk_jax.engine.round import TrialState, absorb, begin, in_its_period, remaining, slack
from cbwk_jax.engine.segments import between_rounds, flag_nan_state, schedule, with_settled_types
from cbwk_jax.engine.steps import decide, take_outcome
from cbwk_jax.offline.estimates import (
    INVALID,
    Answer,
    Contexts,
    Question,
    UnanswerableError,
    padded,
    payable,
    spendable,
)
from cbwk_jax.offline.weights import Weights
from cbwk_jax.runners.cpu.in_place import blank, bound, on_host
from cbwk_jax.types import (
    Decision,
    EarlyFeedback,
    Observation,
    Policy,
    PolicyWrapper,
    Problem,
    Sample,
    State,
    component,
    static,
)


@component
class ShownRows:
    """The rows `order[:end]`, shown in turn. Row i is accepted if the policy picks `arms[i]`.

    If the policy plays no arm, the outcome is known to be 0, and row i is accepted if
    `may_pass[i]`.
    """

    order: Array
    arms: Array
    may_pass: Array
    end: Array


@component
class Position:
    """A run's progress: a cursor in each `ShownRows`, and the arms `asked` for, accepted or not."""

    cursors: list[Array]
    round: Array
    asked: Array
    current: TrialState | None = None


@component
class ReplayedRun:
    """The arguments and the state of a compiled run.

    `rows[0]` supplies rewards and costs, and `rows[-1]` the training samples. If `greatest` gives
    each arm's greatest cost, only affordable arms are offered, and so `stop` is `"never"`.
    """

    policy: Policy
    problem: Problem
    greatest: Array | None
    contexts: Contexts
    outcomes: Array
    rows: list[ShownRows]
    seed: Array
    trial: Array
    until: Array
    position: Position
    stop: str = static()


class Accepted(NamedTuple):
    """A round played on the row before `cursor`. If the rows ran out, `cursor` is `end + 1`."""

    cursor: Array
    asked: Array
    observation: Observation
    decision: Decision
    values: Array
    is_refused: Array


@component
class LearnsFrom(PolicyWrapper):
    """The inner policy, learning from this `sample` in place of the round's own."""

    sample: Sample

    def learn(self, problem: Problem, state: State, sample: Sample) -> State:
        own, is_played = self.sample, jnp.asarray(sample.observed)
        own = replace(
            own, weight=own.weight * is_played, observed=is_played & jnp.asarray(own.observed)
        )
        return self.inner.learn(problem, state, own)


def _start(run: ReplayedRun) -> ReplayedRun:
    draws = Draws.for_trial(run.seed, run.trial)
    trial = begin(run.policy, run.problem, draws, run.stop, jnp.bool_(True))
    return replace(run, position=replace(run.position, current=trial, round=jnp.int32(0)))


def _is_refused(offered: Observation, allowed: Observation, arm: Array, n_arms: int) -> Array:
    """Whether an `Agent` would refuse: no offered arm is affordable, or the chosen one is not."""
    if offered.available is None or allowed.available is None:
        return jnp.bool_(False)
    lacking = offered.available & ~allowed.available
    is_empty = ~allowed.available[:n_arms].any() & (lacking.any() | (len(lacking) == n_arms))
    return is_empty | (lacking & (jnp.arange(len(lacking)) == arm)).any()


def _accepted(
    run: ReplayedRun, trial: TrialState, t: Array, rows: ShownRows, cursor: Array
) -> Accepted:
    policy, problem, spec = run.policy, run.problem, run.problem.spec
    n_arms, left = spec.n_arms, remaining(problem, trial, t)
    draws = Draws.for_trial(run.seed, run.trial).at(t)
    fitting = every = jnp.ones(n_arms, bool) if spec.restricts_arms else None
    if run.greatest is not None:
        fitting, left = payable(run.greatest, spendable(left, allowance(problem, t))), left.clip(0)

    def seen_at(cursor: Array, arms: Array | None) -> Observation:
        row, ahead = take(rows.order, cursor), slack(problem, trial, t)
        return run.contexts.observation(policy, spec, row, t, left, arms, ahead)

    def attempt(search: Any) -> Any:
        _, cursor, asked, *_ = search
        own = decide(policy, problem, trial.state, seen := seen_at(cursor, fitting), draws)
        arm = jnp.asarray(own.arm, jnp.int32)
        is_refused = _is_refused(seen_at(cursor, every), seen, arm, n_arms)
        is_real = (arm >= 0) & (arm < n_arms) & ~is_refused  # the ledger flags an invalid arm
        found = jnp.where(is_real, arm == take(rows.arms, cursor), take(rows.may_pass, cursor))
        own = replace(jax.tree.map(lambda x: jnp.asarray(x, float), own), arm=arm)
        return found, cursor + 1, asked | (is_real & (jnp.arange(n_arms) == arm)), own, is_refused

    none = Decision(jnp.int32(0), jnp.zeros(()), jnp.zeros_like(left), jnp.zeros(()))
    found, cursor, asked, decision, is_refused = lax.while_loop(
        lambda search: ~search[0] & (search[1] < rows.end),
        attempt,
        (jnp.bool_(False), cursor, jnp.zeros(n_arms, bool), none, jnp.bool_(False)),
    )
    is_real, seen = (decision.arm < n_arms) & ~is_refused, seen_at(cursor - 1, every)
    values = is_real * take(run.outcomes, take(rows.order, cursor - 1))
    if seen.available is not None:  # the ledger skips a round that has no action
        seen = replace(seen, available=seen.available & ~is_refused)
    return Accepted(cursor + ~found, asked, seen, decision, values, is_refused)


def _sample(run: ReplayedRun, state: State, round: Accepted) -> Sample:
    outcome = EarlyFeedback(round.values[0], round.values[1:], ~round.is_refused, True)
    own = run.policy, run.problem, state, round.observation, round.decision, outcome
    pending = take_outcome(*own, is_observed=False)[1]
    return pending.completed(outcome, round.observation.round, outcome.played)


def _round(run: ReplayedRun, position: Position) -> Position:
    assert position.current
    t, draws = position.round, Draws.for_trial(run.seed, run.trial).at(position.round)
    trial = in_its_period(run.problem, position.current, t, run.stop)
    found = [_accepted(run, trial, t, *x) for x in zip(run.rows, position.cursors, strict=True)]
    policy, (paid, *others) = run.policy, found
    if others:
        policy = LearnsFrom(policy, _sample(run, trial.state, others[0]))
    round = paid.observation, paid.decision, paid.values, paid.values
    after, *_ = absorb(policy, run.problem, trial, *round, draws, run.stop)
    asked = position.asked | paid.asked | found[-1].asked
    return Position([x.cursor for x in found], t + 1, asked, after)


def _play(run: ReplayedRun) -> ReplayedRun:
    def goes_on(position: Any) -> Array:
        has_rows = (position.cursors[0] < run.rows[0].end) & (
            position.cursors[-1] < run.rows[-1].end
        )
        return position.current.ledger.live & (position.round < run.until) & has_rows

    position: Any = lax.while_loop(goes_on, partial(_round, run), run.position)
    return replace(run, position=replace(position, current=flag_nan_state(position.current)))


def _refit(run: ReplayedRun) -> ReplayedRun:
    position: Any = run.position
    trial = position.current
    state = between_rounds(run.policy, run.problem, trial.state, trial, position.round, run.stop)
    return replace(run, position=replace(position, current=replace(trial, state=state)))


@jax.jit
def _later_position(run: ReplayedRun) -> Any:
    """The position after a round. Only its shapes are used, and `jit` caches them."""
    first: Any = _start(run).position
    return with_settled_types(first, _round(run, first))  # type: ignore[arg-type]


class Replayer:
    """One policy's compiled runs, on one or two lists of rows whose capacities are `sizes`."""

    def __init__(
        self,
        policy: Policy,
        question: Question,
        log: Log,
        weights: Weights,
        contexts: Contexts,
        sizes: list[int],
        seed: int,
    ) -> None:
        problem, stop, greatest = question
        self._log, self._weights, self.horizon = log, weights, problem.horizon
        word, zero = np.uint32(seed), np.int32(0)
        places: Any = [padded(np.zeros(size, np.int32)) for size in sizes]
        rows = [ShownRows(x, x, x != 0, zero) for x in places]  # type: ignore[arg-type]
        position = Position([zero] * len(rows), zero, np.zeros(problem.spec.n_arms, bool))  # type: ignore[arg-type, list-item]
        limit, stop = (greatest, "never") if stop == "fallback" else (None, stop)
        fields: Any = policy, problem, limit, None, padded(log.outcomes), rows, word, word, zero
        fields += position, stop
        run = replace(on_host(ReplayedRun(*fields)), contexts=contexts)
        self._run: Any = replace(run, position=blank(_later_position.eval_shape(abstract(run))))
        self._pauses = schedule(policy, problem).pauses
        self._start, self._play = bound(_start, self._run), bound(_play, self._run)
        self._refit = bound(_refit, self._run) if self._pauses else None

    @property
    def asked(self) -> np.ndarray:
        """The arms that the policy has picked in any row so far."""
        return self._run.position.asked

    @property
    def used(self) -> float:
        """The largest share of any list of rows that has been shown."""
        each = zip(self._run.position.cursors, self._run.rows, strict=True)
        return max(cursor / max(rows.end, 1) for cursor, rows in each)

    def show(self, order: np.ndarray, coins: np.ndarray, which: int = 0) -> None:
        """Replace list `which` with these rows, and start from its beginning.

        A row can be accepted for its logged arm if its coin is below its weight, and for a round
        without an arm if its coin is below 1.
        """
        rows, n = self._run.rows[which], len(order)
        rows.order[:n], rows.may_pass[:n], rows.end[...] = order, coins < 1, n
        rows.arms[:n] = np.where(coins < self._weights.values[order], self._log.arms[order], -1)
        self._run.position.cursors[which][...] = 0

    def _violation(self) -> np.ndarray:
        """The run's violation of each constraint, counting the rounds that it did not reach."""
        problem, trial = self._run.problem, self._run.position.current
        if not (constraints := problem.spec.constraints):
            return np.zeros(0)
        if problem.periods:
            return trial.tally.violation
        sums = np.append(trial.tally.rewards.value[0], trial.ledger.sums.value[1:])
        return np.asarray(constraints.violation(sums, problem.horizon))

    def mean_of(self, runs: np.ndarray) -> tuple[Answer, np.ndarray]:
        """The mean of results of `play`, as an `Answer` with no interval; and each arm's plays."""
        k, n_arms = self._run.problem.spec.n_resources, len(self.asked)
        (reward, *spent, rounds), plays, violation = np.split(
            runs.mean(axis=0), [2 + k, 2 + k + n_arms]
        )
        met = float(np.mean(~runs[:, 2 + k + n_arms :].any(axis=1)))
        answer = Answer(reward, 0.0, np.array(spent), rounds, 0, violation=violation, met=met)
        return answer, plays

    def play(self, number: int) -> np.ndarray | None:
        """One run's reward, costs, rounds, plays by arm and violations; None if rows ran out."""
        run, position = self._run, self._run.position
        ledger, run.trial[...] = position.current.ledger, number
        self._start()
        for pause in (*self._pauses, self.horizon):
            run.until[...] = pause
            self._play()
            if not (self._refit and ledger.live and position.round == pause < self.horizon):
                break
            self._refit()
        for arm in np.flatnonzero(self.asked):
            if fault := self._weights.faults[arm]:
                raise UnanswerableError(fault)
        if self.used > 1:
            return None
        if not ledger.finite:
            raise UnanswerableError(INVALID)
        if ledger.live and position.round < self.horizon:
            return None
        plays = position.current.pulls[: len(self.asked)]
        totals = [*ledger.sums.value, ledger.rounds.item(), *plays, *self._violation()]
        return np.array(totals, float)
