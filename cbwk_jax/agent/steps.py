"""What an agent asks of its policy, each as a function from a `AgentState` to the next."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax._stepwise import News, Note, Stepwise, stepwise
from cbwk_jax.core import checks
from cbwk_jax.core.arrays import select
from cbwk_jax.core.delays import Delay, Delays
from cbwk_jax.core.draws import Draws
from cbwk_jax.engine.segments import with_settled_types
from cbwk_jax.policies._selection import any_allowed
from cbwk_jax.types import (
    Decision,
    Feedback,
    Observation,
    Policy,
    Problem,
    Spec,
    Standing,
    State,
    component,
)


def as_live(spec: Spec) -> Spec:
    """Any arm may be missing, and a reward and its costs may come late and apart."""
    return replace(spec, restricts_arms=True, delays=Delays(Delay(2), Delay(1)))


def features_shape(spec: Spec) -> tuple[int, ...]:
    """Of one request."""
    return (spec.n_features,) if spec.shared_context else (spec.n_arms, spec.n_features)


@component
class Request:
    """`allowed` are the `available` actions that can be paid for."""

    features: Array
    available: Array
    allowed: Array


@component
class Moment:
    round: Array
    rounds_left: Array
    row: Array
    remaining: Array


@component
class Report:
    """An outcome, or while a round ends, what stands for the part that is unknown."""

    reward: Array
    cost: Array
    played: Array
    is_cost_known: Array


@component
class Letter:
    """What a choice leaves behind, for when its outcome comes."""

    note: Note
    moment: Moment


@component
class AgentState:
    """The `problem` has no `standing`. `explore` is the share of uniform choices, if any.

    `change` is for the next `replan`.
    """

    policy: Policy
    problem: Problem
    seed: Array
    explore: Array | None
    change: Array
    request: Request
    moment: Moment
    decision: Decision
    report: Report
    state: State = None
    letter: Letter | None = None

    @property
    def player(self) -> Stepwise:
        return stepwise(self.policy)

    def problem_at(self, moment: Moment) -> Problem:
        known = self.report.is_cost_known
        standing = Standing(moment.round, moment.rounds_left, moment.remaining, known)
        return replace(self.problem, standing=standing)

    @property
    def now(self) -> Problem:
        return self.problem_at(self.moment)

    @property
    def round(self) -> Array:
        """Parts were promised a round below the horizon."""
        return jnp.minimum(self.moment.round, self.problem.horizon - 1)

    def observation(self, available: Array) -> Observation:
        spec, moment = self.problem.spec, self.moment
        features = jnp.broadcast_to(self.request.features, (spec.n_arms, spec.n_features))
        row = moment.row if self.player.sees_row else None
        return Observation(features, self.round, moment.remaining, available=available, row=row)


def start(desk: AgentState) -> AgentState:
    return replace(desk, state=desk.policy.init(desk.now, Draws.for_trial(desk.seed, 0)))


def decide(desk: AgentState) -> AgentState:
    draws, spec = Draws.for_trial(desk.seed, 0).at(desk.moment.round), desk.problem.spec

    def among(allowed: Array) -> Decision:
        return desk.policy.decide(desk.now, desk.state, desk.observation(allowed), draws)

    own = decision = among(desk.request.allowed)
    checks.shapes("cost_estimate", own.cost_estimate, (spec.n_resources,))
    if desk.explore is not None:
        # Given the policy's own draw, this is each arm's probability, whatever the policy.
        arms = desk.request.allowed[: spec.n_arms]
        share, (arm, chance) = desk.explore * arms.any(), any_allowed(arms, draws, "explored arm")
        forced = replace(among(jnp.arange(spec.n_actions) == arm), arm=arm)
        decision = select(draws.uniform("explore") < share, forced, own)
        chance = share * chance * (decision.arm < spec.n_arms)
        decision = replace(decision, probability=chance + (1 - share) * (decision.arm == own.arm))
    return replace(desk, decision=decision)


def advance(desk: AgentState) -> AgentState:
    seen, report = desk.observation(desk.request.available), desk.report
    known = Feedback(report.reward, report.cost)
    state, note = desk.player.advance(
        desk.now, desk.state, seen, desk.decision, known, report.played
    )
    return replace(desk, state=state, letter=Letter(note, desk.moment))


def _learn(desk: AgentState, part: str) -> AgentState:
    letter, report = desk.letter, desk.report
    assert letter
    feedback = Feedback(report.reward * (part != "cost"), report.cost * (part != "reward"))
    news = News(letter.note, feedback, letter.moment.round, report.played, part)
    return replace(desk, state=desk.player.learn(desk.problem_at(letter.moment), desk.state, news))


LEARN = {part: partial(_learn, part=part) for part in ("reward", "cost", "both")}


def refit(desk: AgentState) -> AgentState:
    return replace(desk, state=desk.policy.refit(desk.now, desk.state, desk.round))


def replan(desk: AgentState) -> AgentState:
    state = desk.player.replan(desk.now, desk.state, desk.round, desk.change)
    return replace(desk, state=state, change=jnp.ones_like(desk.change))


@jax.jit
def later_shapes(desk: AgentState) -> Any:
    """The state and the letter. It is jitted for its cache of shapes, and never run."""
    first = start(desk)
    later = LEARN["both"](advance(first))
    return with_settled_types(first.state, later.state), later.letter
