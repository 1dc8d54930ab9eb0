"""Worlds with state. Their instance changes in each round, so the trial's state carries it."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.component import parts_of
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.protocols.environment import reacts
from cbwk_jax.types import Environment, Problem, State, component


def fixed_instance(env: Environment, draws: Draws) -> State:
    return None if reacts(env) else env.instance(draws)


def in_its_run(env: Environment, problem: Problem) -> Environment:
    """The environment, with the run's problem in each field that holds a `Problem`."""

    def is_problem(part: Any) -> bool:
        return isinstance(part, Problem)

    if not (reacts(env) and parts_of(env, Problem)):
        return env
    return jax.tree.map(lambda x: problem if is_problem(x) else x, env, is_leaf=is_problem)


def check_nothing_is_frozen(env: Environment) -> None:
    if reacts(env) or not dataclasses.is_dataclass(env):
        return
    for inner in parts_of(list(vars(env).values()), Environment):
        if reacts(inner):
            raise ValueError(
                f"env {type(env).__name__} holds an env that reacts, but has no react() to pass "
                "the rounds on to it, so that one would stand still"
            )
        check_nothing_is_frozen(inner)


def checked_records(named: Any) -> dict[str, Array]:
    if not isinstance(named, dict) or not all(str(name).isidentifier() for name in named):
        raise TypeError("recorded() must return a dict whose keys are names, like {'step': step}")
    return {name: jnp.asarray(value, float) for name, value in named.items()}


def with_envs_records(
    recorded: dict[str, Array] | None, env: Environment, instance: State
) -> dict[str, Array] | None:
    """The policy's `recorded` values, and those of a world that reacts."""
    own = checked_records(env.recorded(instance)) if reacts(env) else {}
    if both := sorted({*own} & {*(recorded or ())}):
        raise ValueError(f"the env and the policy both record {both[0]!r}; rename one of them")
    return (recorded or {}) | own or None


def next_instance(
    env: Environment, instance: State, context: State, arm: Array, draws: Draws
) -> State:
    after = env.react(instance, context, arm, draws)
    was, now = (jax.tree.map(lambda x: str(list(jnp.shape(x))), x) for x in (instance, after))
    if jax.tree.flatten(was) != jax.tree.flatten(now):
        raise ValueError(
            f"the env's react must return an instance like the last, with shapes {was}; got {now}"
        )
    return after


@component
class MetRound:
    """All that a benchmark needs of a round: the `means` `[1 + K, n]`, and which are available."""

    means: Array
    available: Array | None

    @staticmethod
    def of(env: Environment, instance: State, context: State) -> MetRound:
        """Of an auction's many bids it keeps only the `extreme_arms`."""
        if env.spec.restricts_arms:
            available = jnp.asarray(env.available_arms(instance, context), bool)
            return MetRound(env.means(instance, context), available)
        if not env.spec.auction or (arms := env.extreme_arms(instance, context)) is None:
            return MetRound(env.means(instance, context), None)
        return MetRound(jnp.stack([env.mean(instance, context, arm) for arm in arms], 1), None)
