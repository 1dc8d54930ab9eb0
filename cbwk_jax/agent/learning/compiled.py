"""A compiled policy: plain Python values go in and out, and each step is one native call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cbwk_jax.agent.config import AgentConfig
from cbwk_jax.agent.learning import transitions
from cbwk_jax.agent.learning.transitions import AgentState, Exploration, Moment, Request
from cbwk_jax.core.arrays import abstract
from cbwk_jax.core.program_hashes import program_hash
from cbwk_jax.engine.segments import due_rounds
from cbwk_jax.engine.steps import sample_targets
from cbwk_jax.runners.cpu.in_place import PackedBuffer, blank, bound, on_host, stage_of
from cbwk_jax.types import Decision, EarlyFeedback, Policy


class CompiledPolicy:
    """A policy's compiled steps, and the buffers that they read and write in place.

    `policy` is the caller's. `live` is the same policy with its oracles wrapped for an agent.
    """

    def __init__(
        self, policy: Policy, live: Policy, config: AgentConfig, has_first_defaults: bool
    ) -> None:
        self.policy, self.has_first_defaults = policy, has_first_defaults
        problem = config.problem()
        zeros: Any = np.zeros  # a buffer takes only the shapes and dtypes
        spec, integer, real, flag = problem.spec, zeros((), np.int32), zeros(()), zeros((), bool)
        each, mask = zeros(spec.n_resources), zeros(spec.n_actions, bool)
        totals = zeros(3 + spec.n_resources) if spec.constraints else None
        self.request = PackedBuffer(Request(zeros(config.features_shape), mask, mask))
        self.moment = PackedBuffer(Moment(integer, integer, integer, each, totals))
        self.decision = PackedBuffer(Decision(integer, real, each, real))
        self.feedback = PackedBuffer(EarlyFeedback(real, each, flag, flag))
        problem = replace(problem, greatest_cost=np.full((len(each), spec.n_arms), np.inf))  # type: ignore[arg-type]
        self.usual_costs, self.explored, exploration = None, None, None
        if config.explore:
            self.usual_costs = PackedBuffer(np.zeros((spec.n_resources, spec.n_arms)))
            self.explored = PackedBuffer(np.zeros(spec.n_arms))
            exploration = Exploration(on_host(config.explore), self.usual_costs.arrays)
        change = on_host(each + 1)
        given: Any = *on_host((live, problem, np.uint32(config.seed))), exploration, change
        buffers = self.request, self.moment, self.decision, self.feedback
        agent = AgentState(*given, *(x.arrays for x in buffers))
        agent = replace(agent, explored=self.explored.arrays if self.explored else None)
        state, sample = transitions.later_shapes.eval_shape(abstract(agent))
        self.sample, self.features = PackedBuffer(sample), np.asarray(agent.request.features)
        self.masks = self.request.memory[self.features.nbytes :]
        self.agent = agent = replace(agent, state=blank(state), sample=self.sample.arrays)
        self.is_capped = True  # a loaded agent may have a request's caps, so reset them once

        self.targets, self.sees_row = sample_targets(live, problem), live.sees_row
        self.refits, self.replans = due_rounds(live, problem)
        self.horizon, has_history = problem.horizon, problem.horizon in live.refit_rounds(problem)
        self.refit_gap = max(problem.horizon // 4, 1) if has_history and self.refits else 0
        self.pauses = self.refits | self.replans
        # Every step is compiled here, so that no request has to wait for the compiler.
        self.choose = bound(transitions.choose, agent)
        self.end_round = bound(transitions.end_round, agent)
        self.learners = {each: bound(transitions.LEARN[each], agent) for each in self.targets}
        self.replan = bound(transitions.replan, agent)
        if self.refits:
            self.refit = bound(transitions.refit, agent)

    def is_late_refit(self, round: int) -> bool:
        return round >= self.horizon and not (round - self.horizon) % self.refit_gap

    def pace_to(self, rate: np.ndarray) -> None:
        """Rescale the policy's budgets to this rate per round, wherever the rate is positive."""
        budgets, change = np.asarray(self.agent.problem.budgets), np.asarray(self.agent.change)
        wanted = np.where(rate > 1e-30, rate * self.agent.problem.horizon, budgets)
        change[:], budgets[:] = change * (wanted / budgets), wanted

    def cap(self, stated: list[list[float]] | None) -> None:
        """Show the policy the greatest costs `[K, A]` of the request, or that it has none."""
        np.asarray(self.agent.problem.greatest_cost)[...] = stated or np.inf
        self.is_capped = stated is not None

    def start(self, rounds_left: int, remaining: list[float]) -> None:
        totals = self.agent.moment.totals
        zeros = [] if totals is None else [0.0] * len(totals)
        self.moment.write(0, rounds_left, 0, *remaining, *zeros)
        bound(transitions.start, self.agent)()

    def learn(
        self,
        targets: Sequence[str],
        reward: float,
        cost: Sequence[float],
        observed: bool,
        is_first: bool = True,
    ) -> None:
        """Learn an outcome. The `sample` buffer must hold the pending sample of its choice."""
        self.feedback.write(reward, *cost, observed, is_first)
        for each in targets:
            self.learners[each]()

    def arrays(self) -> dict[str, np.ndarray]:
        """Every array that changes. They are numbered, so a saved file names no private field."""
        groups = {name: getattr(self.agent.problem, name) for name in ("budgets", "greatest_cost")}
        groups |= {
            name: getattr(self.agent, name)
            for name in ("change", "request", "moment", "decision", "state", "sample")
        }
        return {
            f"{name}.{i}": leaf
            for name, group in groups.items()
            for i, leaf in enumerate(jax.tree.leaves(group))
        }

    @functools.cached_property
    def computation(self) -> str:
        """A hash of the policy's traced steps. It does not depend on `explore`."""
        shapes = abstract(replace(self.agent, exploration=None, explored=None))
        used = [transitions.choose, transitions.end_round, transitions.replan]
        used += [transitions.LEARN[each] for each in self.targets]
        used += [transitions.refit] if self.refits else []
        return program_hash([stage_of(shapes, step).jaxpr for step in used])
