"""Training a new policy on past outcomes, which are not charged to its budgets."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.agent.learning.compiled import CompiledPolicy
from cbwk_jax.agent.learning.transitions import AgentState
from cbwk_jax.core import checks
from cbwk_jax.core.description import describe
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.labels import arm_labels, by_resource, is_labelled
from cbwk_jax.data.logs.log import Log
from cbwk_jax.runners.cpu.in_place import bound, on_host
from cbwk_jax.storage.events import features_shape
from cbwk_jax.types import (
    Estimate,
    Observation,
    Oracle,
    OracleWrapper,
    Sample,
    Spec,
    State,
    Task,
    component,
    static,
)


@component
class WarmStart(OracleWrapper):
    """Shifts an oracle's rounds and horizon by `n`, so that its history has room for the past."""

    n: int = static()
    has_refits: bool = static()

    @property
    def learns_apart(self) -> bool:  # type: ignore[override]
        """False with refits, since the two copies would each keep and refit all the past data."""
        return self.oracle.learns_apart and not self.has_refits

    def _longer(self, task: Task) -> Task:
        return replace(task, horizon=task.horizon + self.n)

    def check(self, task: Task) -> None:
        self.oracle.check(self._longer(task))

    def init(self, task: Task, draws: Draws) -> State:
        return self.oracle.init(self._longer(task), draws)

    def predict(self, task: Task, state: State, observation: Observation) -> Estimate:
        seen = replace(observation, round=observation.round + self.n)
        return self.oracle.predict(self._longer(task), state, seen)

    def update(self, task: Task, state: State, sample: Sample) -> State:
        sample = replace(sample, round=sample.round + self.n)
        return self.oracle.update(self._longer(task), state, sample)

    def refit_rounds(self, horizon: int) -> tuple[int, ...]:
        """Refits that would fall within the past data become one refit before round 0."""
        own = self.oracle.refit_rounds(horizon + self.n)
        return tuple(sorted({max(t - self.n, 0) for t in own}))

    def refit(self, task: Task, state: State, rounds: Array) -> State:
        own = self.oracle.refit_rounds(task.horizon + self.n)
        missed = max((t for t in own if t <= self.n), default=0)
        rounds = jnp.where(rounds == 0, missed, rounds + self.n)
        return self.oracle.refit(self._longer(task), state, rounds)


def with_warm_start(oracle: Oracle, horizon: int, n: int) -> Oracle:
    has_refits = bool(oracle.refit_rounds(horizon + n))
    is_needed = n and (has_refits or not oracle.forgets)
    return WarmStart(oracle, n, has_refits) if is_needed else oracle


def _arrays_of(log: Log, spec: Spec) -> tuple[Any, ...]:
    own, other = (
        dict(describe("", [arm_labels(x), x.n_features, x.scaling])) for x in (log.spec, spec)
    )
    if own != other:
        raise ValueError(
            "past is a log with other arms or another encoding than the spec's; use its own "
            "log.spec, read an agent's log with spec=, or pass (features, arms, rewards, costs)"
        )
    return log.features, log.arms, log.outcomes[:, 0], log.outcomes[:, 1:]


def checked_past(past: Any, spec: Spec) -> Sample | None:
    """The past as stacked samples with rounds −n to −1, or None if it has no real arm's outcome."""
    past = _arrays_of(past, spec) if isinstance(past, Log) else past
    if not isinstance(past, tuple | list) or len(past) != 4:
        raise TypeError("past must come from read_log, or be (features, arms, rewards, costs)")
    arms = checks.array("past arms", past[1], at_least=0, at_most=spec.n_actions - 1)
    checks.refuse_entries("past arms", arms, arms % 1 != 0, "an index")
    n, arms = arms.size, arms.astype(np.int32)
    features = checks.array("past features", np.ones((n, 1)) if past[0] is None else past[0])
    costs = past[3]
    if is_labelled(costs) and getattr(costs, "ndim", 2) == 2:
        costs = np.transpose(
            by_resource("past costs", costs, spec.resource_names, spec.n_resources)
        )
    rewards, costs = checks.array("past rewards", past[2]), checks.array("past costs", costs)
    costs = costs[:, None] if costs.ndim == 1 else costs
    found = [list(x.shape) for x in (features, arms, rewards, costs)]
    if found != (wanted := [[n, *features_shape(spec)], [n], [n], [n, spec.n_resources]]):
        raise ValueError(f"past's arrays must have the shapes {wanted}, got {found}")
    if not len(rows := np.flatnonzero(arms < spec.n_arms)):
        return None
    features = features[rows] if spec.shared_context else features[rows, arms[rows]]
    values, rounds = np.column_stack([rewards, costs])[rows], np.arange(-len(rows), 0)
    return on_host(Sample(features, arms[rows], values, np.ones(len(rows)), rounds, is_past=True))  # type: ignore[arg-type]


def _learn_from_past(arrays: tuple[AgentState, Sample]) -> tuple[AgentState, Sample]:
    agent, samples = arrays

    def step(i: Array, state: State) -> State:
        return agent.policy.learn(agent.now, state, jax.tree.map(lambda x: x[i], samples))

    return replace(agent, state=lax.fori_loop(0, len(samples.arm), step, agent.state)), samples


def learn_from_past(compiled: CompiledPolicy, samples: Sample) -> None:
    bound(_learn_from_past, (compiled.agent, samples))()
