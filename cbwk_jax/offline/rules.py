"""Rules: policies that neither learn nor pace, and so have fixed probabilities in each row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.arrays import abstract, take
from cbwk_jax.core.dependence import sources
from cbwk_jax.core.draws import Draws
from cbwk_jax.data.logs.log import Log
from cbwk_jax.engine.steps import decide
from cbwk_jax.offline.estimates import INVALID, Chances, Contexts, UnanswerableError
from cbwk_jax.policies._fixed import Unchanging
from cbwk_jax.policies._selection import sample
from cbwk_jax.runners.cpu.in_place import bound, on_host
from cbwk_jax.runners.cpu.stages import cached_like_jit
from cbwk_jax.types import (
    Budget,
    Decision,
    Feedback,
    Observation,
    Policy,
    Problem,
    component,
    static,
)

Rule = Callable[[np.ndarray], Chances]  # its argument marks the affordable arms, `[A]`
_DRAWS, _FEWEST_DRAWS, _MOST_DRAWS = 10**7, 32, 1024


def _among_allowed(chances: Any, allowed: Any, null_arm: bool, xp: Any) -> Any:
    """π(a)/Σπ over the `allowed` arms. If that sum is 0, it falls back as `policies.fixed` does."""
    n, offered = allowed.shape[-1], xp.concatenate([allowed, allowed[..., :1] | True], axis=-1)
    total = (kept := chances * offered).sum(axis=-1, keepdims=True)
    other = xp.arange(n + 1) == (n if null_arm else offered.argmax(axis=-1)[..., None])
    return xp.where(total > 0, kept / xp.maximum(total, 1e-30), other)


def _is_answered(log: Log, payable: np.ndarray) -> np.ndarray:
    """Whether each request is served, `[n, 1]` or `[1]`. One with no affordable arm is refused."""
    available = np.ones_like(payable) if log.available is None else log.available
    is_empty = ~available.any(axis=-1, keepdims=True)
    return (available & payable).any(axis=-1, keepdims=True) | (is_empty & log.spec.null_arm)


def table_rule(chances: Chances, log: Log) -> Rule:
    own = chances if log.available is None else Chances.each(chances.table[chances.places])

    def rule(payable: np.ndarray) -> Chances:
        if log.available is None and payable.all():
            return own
        allowed = payable if log.available is None else payable & log.available
        table = _among_allowed(own.table, allowed, log.spec.null_arm, np)
        return own._replace(table=table * _is_answered(log, payable))

    return rule


@component
class Tabled(Unchanging):
    """A table of probabilities as a policy for replay. The problem must have a null arm."""

    table: Array
    index: Array
    falls_to_null: bool = static()

    sees_row = True

    def decide(
        self, problem: Problem, state: None, observation: Observation, draws: Draws
    ) -> Decision:
        assert observation.row is not None
        chances = take(self.table, take(self.index, observation.row))
        available = observation.available
        if available is not None:
            chances = _among_allowed(chances, available[:-1], self.falls_to_null, jnp)
        arm, probability = sample(chances, draws, chances > 0)
        return Decision(arm, jnp.zeros(()), jnp.zeros_like(problem.budgets), probability)


def _shown(policy: Policy, problem: Problem, contexts: Contexts, t: Array, left: Array) -> Any:
    allowed = jnp.ones(problem.spec.n_arms, bool) if problem.spec.restricts_arms else None
    slack = problem.spec.constraints.rates + t if problem.spec.constraints else None
    return contexts.observation(policy, problem.spec, jnp.int32(0), t, left, allowed, slack)


@cached_like_jit
def _changes(shapes: tuple[Policy, Problem, Contexts], _: None) -> bool:
    """Whether the chosen arm may depend on the round, the remaining budget or a changing state."""

    def arm(t: Array, policy: Policy, problem: Problem, contexts: Contexts) -> Array:
        draws, left = Draws.for_trial(0, 0), problem.budgets + t
        seen = _shown(policy, problem, contexts, t.astype(jnp.int32), left)
        first = policy.init(problem, Draws.for_trial(0, t))
        decision = decide(policy, problem, first, seen, draws)
        later = policy.update(problem, first, seen, decision, Feedback(left[0], left))
        if policy.refit_rounds(problem):
            later = policy.refit(problem, later, seen.round)
        if policy.replan_rounds(problem):
            budget = Budget(seen.round, left, jnp.ones_like(left), slack=seen.slack)
            later = policy.replan(problem, later, budget)
        state = jax.tree.map(lambda a, b: a if a is b else jnp.where(t > 0, a, b), first, later)
        return decide(policy, problem, state, seen, draws).arm

    return bool(sources(arm, *shapes))


@cached_like_jit
def _is_random(shapes: tuple[Policy, Problem, Contexts], _: None) -> bool:
    def arm(t: Array, policy: Policy, problem: Problem, contexts: Contexts) -> Array:
        draws = Draws.for_trial(0, 0)
        seen = _shown(policy, problem, contexts, jnp.int32(0), problem.budgets)
        return decide(policy, problem, policy.init(problem, draws), seen, draws.at(t)).arm

    return bool(sources(arm, *shapes))


def is_rule(policy: Policy, problem: Problem, contexts: Contexts) -> bool:
    return not _changes(abstract((policy, problem, contexts)), None)


def _decisions(arrays: Any, keep: Callable[[Any, Array, Array, Array], Any]) -> Any:
    """Ask the policy `n_draws` times in each row, and pass each arm and probability to `keep`."""
    found, policy, problem, contexts, payable, seed, n, n_draws = arrays
    draws, spec = Draws.for_trial(seed, 0), problem.spec
    state, allowed = policy.init(problem, draws), payable if spec.restricts_arms else None

    def one(i: Array, found: Any) -> Any:
        row = i // n_draws
        seen = contexts.observation(policy, spec, row, jnp.int32(0), problem.budgets, allowed)
        decision = decide(policy, problem, state, seen, draws.at(i))
        arm = jnp.asarray(decision.arm, jnp.int32)
        arm = jnp.where((arm >= 0) & (arm < spec.n_actions), arm, spec.n_arms + 1)
        return keep(found, row, arm, decision.probability)

    return lax.fori_loop(0, n * n_draws, one, found), *arrays[1:]


def _list_choices(arrays: Any) -> Any:
    return _decisions(arrays, lambda arms, row, arm, _: arms.at[row].set(arm))


def _count_choices(arrays: Any) -> Any:
    def keep(found: Any, row: Array, arm: Array, probability: Array) -> Any:
        return found[0].at[row, arm].add(1), found[1].at[row, arm].set(probability)

    return _decisions(arrays, keep)


def _stated_or_drawn(drawn: np.ndarray, stated: np.ndarray, n_draws: int) -> np.ndarray:
    """The stated probabilities if they sum to 1 and match the draws; else the drawn frequencies."""
    is_whole = np.allclose(stated.sum(axis=1), 1, atol=1e-4)
    fits = ((drawn - stated) ** 2).sum(axis=1).mean() <= 1.5 / n_draws
    return stated / stated.sum(axis=1, keepdims=True) if is_whole and fits else drawn


def policy_rule(policy: Policy, problem: Problem, log: Log, contexts: Contexts, seed: int) -> Rule:
    """A policy states only its chosen arm's probability, so a random one is asked many times."""
    n, n_draws = len(log.arms), 1
    if _is_random(abstract((policy, problem, contexts)), None):
        n_draws = int(np.clip(_DRAWS // n, _FEWEST_DRAWS, _MOST_DRAWS))

    def asked(step: Callable[[Any], Any], found: Any, payable: np.ndarray) -> Any:
        numbers = np.uint32(seed), np.int32(n), np.int32(n_draws)
        found, own, *others = on_host((found, (policy, problem), payable, *numbers))
        bound(step, (found, *own, contexts, *others))()
        return jax.tree.map(lambda x: x[:n], found)

    def listed(payable: np.ndarray) -> Chances:
        arms = asked(_list_choices, np.zeros(len(contexts.features), np.int32), payable)
        is_answered = _is_answered(log, payable)[..., 0]
        is_absent = (
            log.available is not None
            and ~np.pad(log.available, ((0, 0), (0, 2)), constant_values=True)[np.arange(n), arms]
        )
        if (is_answered & ((arms > len(payable)) | is_absent)).any():
            raise UnanswerableError(INVALID)
        picked, index = np.unique(np.where(is_answered, arms, -1), return_inverse=True)
        is_picked = picked[:, None] == np.arange(len(payable) + 1)
        return Chances(is_picked * np.append(payable, 1.0), index)

    def counted(payable: np.ndarray) -> Chances:
        found = tuple(np.zeros((2, len(contexts.features), len(payable) + 2)))
        drawn, stated = (x.astype(float) for x in asked(_count_choices, found, payable))
        chances = _stated_or_drawn(drawn / n_draws, stated, n_draws) * _is_answered(log, payable)
        is_absent = False if log.available is None else ~log.available
        if chances[:, -1].any() or (chances[:, :-2] * is_absent).any():
            raise UnanswerableError(INVALID)
        return Chances.each(chances[:, :-1] * np.append(payable, True))

    return listed if n_draws == 1 else counted
