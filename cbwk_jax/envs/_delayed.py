"""A world whose feedback reaches the policy late."""

from __future__ import annotations

import reprlib
from collections.abc import Sized
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from cbwk_jax import _checks
from cbwk_jax._changing import Changing, Demand, available_arms, check_world, demand
from cbwk_jax._delays import Delay, Delays
from cbwk_jax.draws import Draws
from cbwk_jax.types import Environment, Spec, State, component

LONGEST_DELAY = 1_000_000


@component
class Delayed(Changing):
    """It differs from `env` only in its spec, from which the engine takes the delays."""

    spec: Spec
    env: Environment

    def check(self, horizon: int) -> None:
        check_world(self.env, horizon)

    def instance(self, draws: Draws) -> State:
        return self.env.instance(draws)

    def context(self, instance: State, draws: Draws) -> State:
        return self.env.context(instance, draws)

    def features(self, instance: State, context: State) -> Array:
        return self.env.features(instance, context)

    def available(self, instance: State, context: State) -> Array | None:
        return available_arms(self.env, instance, context)

    def mean(self, instance: State, context: State, arm: Array) -> Array:
        return self.env.mean(instance, context, arm)

    def means(self, instance: State, context: State) -> Array:
        return self.env.means(instance, context)

    def noise(self, draws: Draws) -> State:
        return self.env.noise(draws)

    def observe(self, mean: Array, arm: Array, noise: State) -> Array:
        return self.env.observe(mean, arm, noise)

    def row(self, context: State) -> Array:
        return self.env.row(context)

    def support(self, instance: State) -> tuple[State, Array]:
        return self.env.support(instance)

    def demand(self, instance: State, draws: Draws, start: int, end: int) -> list[Demand]:
        return demand(self.env, instance, draws, start, end)


def _delay(name: str, given: Any) -> Delay:
    if isinstance(given, tuple) and len(given) == 2:
        raise ValueError(
            f"{name}={given} could be a span or two delays; write range(low, high + 1), or a list"
        )
    if not isinstance(given, Sized) or getattr(given, "ndim", 1) == 0:
        return Delay(_checks.count(name, given, at_least=0, at_most=LONGEST_DELAY))
    if not 0 < len(given) <= LONGEST_DELAY + 1:
        raise ValueError(
            f"{name} must list from 1 to {LONGEST_DELAY + 1} delays, got {reprlib.repr(given)}"
        )
    choices = _checks.array(name, given, at_least=0, at_most=LONGEST_DELAY).ravel()
    _checks.refuse_entries(name, choices, choices % 1 != 0, "a whole number of rounds")
    longest = int(choices.max())
    return Delay(longest, None if choices.min() == longest else choices.astype(np.int32))


def delayed(env: Environment, *, reward: Any = 0, cost: Any = 0) -> Environment:
    """The same world, but a policy hears of each reward and cost so many rounds later.

    The ledger counts both at once. Until a cost arrives, the `remaining` that the policy sees holds
    its estimate.

    Args:
        env: Any environment without delays.
        reward: A number of rounds, up to a million. Or a list to draw one from in each round, such
            as `range(50, 151)` or delays that you have measured.
        cost: Likewise, drawn apart from the reward's. All resources' costs arrive together.
    """
    if _checks.kind("env", env, Environment, "envs.linear()").spec.delays:
        raise ValueError("env already has delays; give both reward= and cost= in one call")
    delays = Delays(_delay("reward", reward), _delay("cost", cost))
    return Delayed(replace(env.spec, delays=delays), env) if delays.longest else env
