"""A policy at its desk: plain Python values go in and out, and each step is one native call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cbwk_jax.agent import steps
from cbwk_jax.agent.steps import AgentState, Moment, Report, Request
from cbwk_jax.core.arrays import abstract
from cbwk_jax.core.traces import program_hash
from cbwk_jax.engine.in_place import PackedBuffer, blank, bound, on_host, stage_of
from cbwk_jax.engine.segments import schedule
from cbwk_jax.types import Decision, Policy, Problem


class CompiledPolicy:
    def __init__(self, policy: Policy, problem: Problem, seed: Any, explore: Any) -> None:
        spec, whole, flag = problem.spec, np.int32(0), np.bool_(False)
        each, mask = np.zeros(spec.n_resources), np.zeros(spec.n_actions, bool)
        features = np.zeros(steps.features_shape(spec))
        slates: list[Any] = [
            (Request, features, mask, mask),
            (Moment, whole, whole, whole, each),
            (Decision, whole, 0.0, each, 0.0),
            (Report, 0.0, each, flag, flag),
        ]
        self.request, self.moment, self.decision, self.report = slates = [
            PackedBuffer(kind(*fields)) for kind, *fields in slates
        ]
        given = on_host((policy, problem, seed, explore, each + 1))
        desk = AgentState(*given, *(x.arrays for x in slates))
        state, letter = steps.later_shapes.eval_shape(abstract(desk))
        self.letter, self.features = PackedBuffer(letter), np.asarray(desk.request.features)
        self.masks = self.request.memory[self.features.nbytes :]
        self.desk = desk = replace(desk, state=blank(state), letter=self.letter.arrays)

        self.hears_apart, self.sees_row = desk.player.hears_apart(problem), desk.player.sees_row
        self.parts = ("reward", "cost") if self.hears_apart else ("both",)
        self.refits = set(schedule(policy, problem).refits)
        # All are compiled now, so that no request waits for it.
        self.decide, self.advance = bound(steps.decide, desk), bound(steps.advance, desk)
        self.learn = {part: bound(steps.LEARN[part], desk) for part in self.parts}
        self.replan = bound(steps.replan, desk)
        if self.refits:
            self.refit = bound(steps.refit, desk)

    def pace_to(self, rate: np.ndarray) -> None:
        """Show the policy budgets with this rate, in each resource that has something left."""
        budgets, change = np.asarray(self.desk.problem.budgets), np.asarray(self.desk.change)
        wanted = np.where(rate > 1e-30, rate * self.desk.problem.horizon, budgets)
        change[:], budgets[:] = change * (wanted / budgets), wanted

    def start(self, rounds_left: int, remaining: list[float]) -> None:
        self.moment.write(0, rounds_left, 0, *remaining)
        bound(steps.start, self.desk)()

    def hear(
        self, parts: Sequence[str], reward: float, cost: Sequence[float], played: bool
    ) -> None:
        """For the choice whose letter is on the desk."""
        self.report.write(reward, *cost, played, True)
        for part in parts:
            self.learn[part]()

    def changing(self) -> dict[str, np.ndarray]:
        """The arrays that a saved agent holds, by name."""
        leaves = jax.tree.leaves_with_path(replace(self.desk, policy=None))  # type: ignore[arg-type]
        return {f"desk{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}

    def computation(self) -> str:
        used = steps.decide, steps.advance, *(steps.LEARN[part] for part in self.learn)
        used += (steps.refit,) * bool(self.refits)
        return program_hash([stage_of(abstract(self.desk), step).jaxpr for step in used])
