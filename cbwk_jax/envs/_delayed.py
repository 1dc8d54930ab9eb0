"""An environment whose feedback reaches the policy late."""

from __future__ import annotations

import reprlib
from collections.abc import Sized
from dataclasses import replace
from typing import Any

import numpy as np

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.core.protocols.delays import Delay, Delays
from cbwk_jax.types import Environment, EnvironmentWrapper, component

LONGEST_DELAY = 1_000_000


@component
class Delayed(EnvironmentWrapper):
    """Only its spec differs from that of `env`. The engine applies the delays."""


def _delay(name: str, given: Any) -> Delay:
    if isinstance(given, tuple) and len(given) == 2:
        raise ValueError(
            f"{name}={given} could be a span or two delays; write range(low, high + 1), or a list"
        )
    if not isinstance(given, Sized) or getattr(given, "ndim", 1) == 0:
        return Delay(checks.count(name, given, at_least=0, at_most=LONGEST_DELAY))
    if not 0 < len(given) <= LONGEST_DELAY + 1:
        raise ValueError(
            f"{name} must list from 1 to {LONGEST_DELAY + 1} delays, got {reprlib.repr(given)}"
        )
    choices = checks.array(name, given, at_least=0, at_most=LONGEST_DELAY).ravel()
    checks.refuse_entries(name, choices, choices % 1 != 0, "a whole number of rounds")
    longest = int(choices.max())
    return Delay(longest, None if choices.min() == longest else choices.astype(np.int32))


@factory
def delayed(
    env: Environment, *, reward: Any = 0, cost: Any = 0, observed: float = 1.0
) -> Environment:
    """The same environment, but each reward and cost reaches the policy some rounds later.

    The ledger counts both at once. Until a cost arrives, the `remaining` budget that the policy
    sees has the cost's estimate deducted instead.

    Args:
        env: Any environment without delays.
        reward: A number of rounds, up to a million. Or a list to draw one from in each round, such
            as `range(50, 151)` or delays that you have measured.
        cost: Likewise, drawn independently. All resources' costs arrive together.
        observed: The share of the rewards that ever arrives, as when only a sample of answers is
            graded. They are picked at random. All costs arrive.
    """
    if checks.kind("env", env, Environment, "envs.linear()").spec.delays:
        raise ValueError("env already has delays; give reward=, cost= and observed= in one call")
    share: Any = checks.number("observed", observed, at_least=0, at_most=1)
    share = share if checks.traced(share) or share < 1 else None
    delays = Delays(replace(_delay("reward", reward), observed=share), _delay("cost", cost))
    is_late = delays.reward.is_late or delays.cost.is_late
    return Delayed(replace(env.spec, delays=delays), env) if is_late else env
