"""Building the `Rounds` of a new agent, and compiling a policy for live use."""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.agent.accounts.account import Account
from cbwk_jax.agent.accounts.counts import Counts
from cbwk_jax.agent.accounts.open_costs import ArmCosts
from cbwk_jax.agent.accounts.resources import Accounts
from cbwk_jax.agent.config import AgentConfig
from cbwk_jax.agent.learning.compiled import CompiledPolicy
from cbwk_jax.agent.learning.warm_start import learn_from_past, with_warm_start
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.agent.timing.calendar import Traffic, period_around
from cbwk_jax.agent.timing.forecast import Clock
from cbwk_jax.agent.timing.shared_time import SharedTime
from cbwk_jax.data.tables.ranges import logged_costs
from cbwk_jax.types import Oracle, OracleWrapper, Policy, Sample, Spec, State, Task, component, span


@component
class RefitsOn(OracleWrapper):
    """Lets an oracle refit past the horizon, by repeating its last scheduled refit on new data."""

    def refit_rounds(self, horizon: int) -> tuple[int, ...]:
        return *self.oracle.refit_rounds(horizon), horizon

    def refit(self, task: Task, state: State, rounds: Array) -> State:
        last = max(self.oracle.refit_rounds(task.horizon))
        return self.oracle.refit(task, state, jnp.where(rounds == task.horizon, last, rounds))


def compiled_for(policy: Policy, config: AgentConfig, has_first_defaults: bool) -> CompiledPolicy:
    def wrapped(part: object) -> object:
        if not isinstance(part, Oracle):
            return part
        oracle = with_warm_start(part, config.horizon, config.n_past)
        return RefitsOn(oracle) if oracle.refit_rounds(config.horizon) else oracle

    config.check_policy(policy)
    live = jax.tree.map(wrapped, policy, is_leaf=lambda part: isinstance(part, Oracle))
    return CompiledPolicy(policy, live, config, has_first_defaults)


def arm_costs(spec: Spec) -> list[list[ArmCosts]]:
    """Initial cost statistics by resource and arm. A spec's are ignored if its arms were edited."""
    ranges, shape = np.asarray(spec.ranges, float)[1:], (spec.n_resources, spec.n_arms, 4)
    is_known = getattr(spec.arm_costs, "shape", None) == shape
    known = np.array(spec.arm_costs, float) if is_known else np.zeros(shape)
    known[..., :3] *= span(ranges)[:, None, None]
    each = zip(ranges[:, 1].tolist(), known.tolist(), strict=True)
    return [[ArmCosts.of(top, *arm) for arm in arms] for top, arms in each]


def new_rounds(policy: Policy, config: AgentConfig, past: Sample | None, now: float) -> Rounds:
    spec, compiled = config.spec, compiled_for(policy, config, False)
    if past is not None and spec.arm_costs is None:
        seen = np.asarray(past.arm), np.asarray(past.values)[:, 1:]
        spec = replace(spec, arm_costs=logged_costs(*seen, spec.n_arms, spec.ranges))
    each = zip(config.share, arm_costs(spec), config.stated, strict=True)
    accounts = Accounts([Account(x, x, arms, stated, granted=x) for x, arms, stated in each])
    clock, arrivals = Clock.of(config.horizon, config.periods), None
    if config.every:
        arrivals = Traffic(*period_around(now, config.every, config.timezone), now, config.horizon)
    compiled.start(clock.rounds_left(), accounts.outlook()[0])
    if past is not None:
        learn_from_past(compiled, past)
    counts = Counts.of(spec.n_actions)
    return Rounds(config, compiled, accounts, clock, counts, SharedTime(now), arrivals)
