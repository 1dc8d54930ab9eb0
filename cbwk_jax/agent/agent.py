"""`Agent`: a policy on real traffic, with an account of each budget."""

from __future__ import annotations

import os
import threading
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cbwk_jax.agent import saving
from cbwk_jax.agent.accounts import UNITS, Account, Accounts
from cbwk_jax.agent.choices import Choice, OpenChoice
from cbwk_jax.agent.clock import Clock
from cbwk_jax.agent.compiled import CompiledPolicy
from cbwk_jax.agent.config import AgentConfig, checked_config, checked_greatest
from cbwk_jax.agent.log_writer import LogWriter
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.agent.warm_start import checked_past, learn_from_past, with_warm_start
from cbwk_jax.core import checks
from cbwk_jax.engine.job import one_budget
from cbwk_jax.types import Policy, Scaling, Spec

_NOTHING = Choice(None, None, 1.0)


class Agent:
    """A policy that makes real choices, and hears of their outcomes later and in any order.

    It plays as trial 0 of `run_trials` would. Calls from several threads are safe, and one that
    raises ValueError changes nothing.

    Args:
        policy: Any that does not see true means.
        spec: An environment's, or a log's.
        horizon: The number of requests that you expect.
        budgets: One total for each resource.
        seed: From 0 to 2³² − 1.
        periods: As in `run_trials`, by requests. To go by the time of day, call `refill` instead.
        carry_over: Add what a period leaves to the next.
        greatest_cost: One number or `[K]`; or for each arm, as `[A, K]` or a dict by name. It is
            held for each open choice, so the budgets are never overspent.
        expire_after: A choice that is still open after so many more requests is closed. If its cost
            is missing, what was held for it counts as spent.
        explore: The share of choices to make uniformly, so that the log can judge other policies.
        past: Outcomes to learn from first, unpaid: a `read_log`, or arrays of
            `(features, arms, rewards, costs)`.
        encoder: From `envs.encoder` or a log. `act` then takes a row, and `save` keeps it.
        log: A `.jsonl` file, which gains a line for each choice once its outcome is whole.

    Examples:
        >>> import cbwk_jax as cb
        >>> env = cb.envs.table(None, [[0.2, 0.9]], [[[0.0], [1.0]]])
        >>> agent = cb.Agent(cb.policies.fixed(1), env.spec, 10, [1.0], greatest_cost=1)
        >>> first, second = agent.act(), agent.act()
        >>> first.arm, second.arm
        (1, None)
        >>> agent.learn(first.id, reward=1, cost=0.25)
        >>> agent.remaining
        [0.75]
    """

    def __init__(
        self,
        policy: Policy,
        spec: Spec,
        horizon: int,
        budgets: Any,
        seed: int = 0,
        *,
        periods: int | None = None,
        carry_over: bool = False,
        greatest_cost: Any = None,
        expire_after: int = 10_000,
        explore: float = 0.0,
        past: Any = None,
        encoder: Any = None,
        log: str | os.PathLike[str] | None = None,
    ) -> None:
        given: Any = horizon, budgets, seed, periods, carry_over, expire_after, explore, encoder
        config = checked_config(AgentConfig(spec, *given))
        greatest = checked_greatest(greatest_cost, spec)
        samples = None if past is None else checked_past(past, spec)
        config = replace(config, n_past=0 if samples is None else len(samples.arm))
        if samples is not None and config.n_past and spec.scaling is None:
            config = replace(
                config, spec=replace(spec, scaling=Scaling.of(samples.features[:, None]))
            )
        compiled, self._has_first_defaults = self._set_up(policy, config, log), False
        middles = np.mean(spec.ranges[1:], axis=1).tolist()
        each = zip(config.share, greatest, middles, strict=True)
        accounts = Accounts([Account.of(*resource, n_arms=spec.n_arms) for resource in each])
        self._rounds = Rounds(config, compiled, accounts, Clock.of(config.horizon, config.periods))
        compiled.start(self._rounds.clock.rounds_left(), accounts.outlook()[0])
        if samples is not None and config.n_past:
            learn_from_past(compiled, accounts, samples)

    def _set_up(self, policy: Policy, config: AgentConfig, log: Any) -> CompiledPolicy:
        self._policy, self._config = config.checked_policy(policy), config
        self._log_writer = None if log is None else LogWriter(Path(log), config.spec)
        self._lock, self._saving = threading.Lock(), threading.Lock()
        warmed = with_warm_start(policy, config.horizon, config.n_past)
        return CompiledPolicy(
            warmed, config.problem(), np.uint32(config.seed), config.explore or None
        )

    @property
    def spec(self) -> Spec:
        """Its `arm_names` name the choices."""
        return self._config.spec

    @property
    def rounds(self) -> int:
        """The requests so far, answered or not."""
        return self._rounds.clock.round

    @property
    def spent(self) -> list[float]:
        """For each resource, the costs heard since the start, and the holds of expired choices."""
        with self._lock:
            return [account.spent / UNITS for account in self._rounds.accounts.each]

    @property
    def held(self) -> list[float]:
        """What this period's open choices hold."""
        with self._lock:
            return [account.held / UNITS for account in self._rounds.accounts.each]

    @property
    def remaining(self) -> list[float]:
        """What this period has neither spent nor held."""
        with self._lock:
            return [(x.left - x.held) / UNITS for x in self._rounds.accounts.each]

    @property
    def open_ids(self) -> list[int]:
        """The choices that await a reward or a cost, oldest first."""
        with self._lock:
            return list(self._rounds.open)

    def act(self, features: Any = None, *, available: Any = None, row: int | None = None) -> Choice:
        """Choose an arm for one request.

        Args:
            features: `[A, d]`; `[d]` for a shared context; None without features; or with an
                `encoder`, a dict of columns.
            available: `[A]` booleans. The null arm always is.
            row: The context's, which only `resolving` with a forecast needs.
        """
        config, rounds = self._config, self._rounds
        features = config.checked_features(features)
        mask = config.every_action if available is None else config.checked_mask(available)
        if row is not None or rounds.compiled.sees_row:
            row = checks.count("row", row, at_least=0)
        with self._lock:
            if (choice := rounds.choose(features, mask, row or 0)) is None:
                return _NOTHING
            if self._log_writer:
                choice.request = rounds.compiled.request.memory.tobytes()
            return Choice(rounds.clock.round - 1, choice.arm, choice.probability)

    def learn(self, id: int, reward: float | None = None, cost: Any = None) -> None:
        """Report a choice's reward, its `cost` in each resource, or both."""
        reward, cost = self._config.checked_outcome(reward, cost)
        with self._lock:
            choice = self._awaiting(id, reward, cost)
            if self._log_writer:
                self._log_writer.add(id, choice, reward, cost)
            is_too_expensive = self._rounds.hear(id, reward, cost)
        if is_too_expensive:
            warnings.warn("a cost passed greatest_cost, so the budget may not hold", stacklevel=2)

    def _awaiting(self, id: Any, reward: Any, cost: Any) -> OpenChoice:
        rounds, is_id = self._rounds, type(id) is int or isinstance(id, np.integer)
        if not is_id or (choice := rounds.open.get(id)) is None:
            if not (is_id and 0 <= id < rounds.clock.round):
                raise ValueError(f"no choice has the id {id!r}")
            is_old = id < rounds.clock.round - self._config.expire_after
            raise ValueError(f"choice {id} has {'expired, or has ' * is_old}its outcome already")
        if reward is not None and choice.reward is not None:
            raise ValueError(f"choice {id} has its reward already")
        if cost and choice.cost:
            raise ValueError(f"choice {id} has its cost already")
        return choice

    def revise(self, horizon: int) -> None:
        """Expect this many requests in all, counted from the start or from the last `refill`."""
        horizon = checks.count("horizon", horizon, at_least=self._config.periods)
        with self._lock:
            self._rounds.end()
            self._rounds.expect(self._rounds.clock.start, horizon)

    def refill(self, budgets: Any = None, *, horizon: int | None = None) -> None:
        """Begin a new period now, by default with the budgets and the horizon first given."""
        config, rounds = self._config, self._rounds
        if config.periods > 1:
            raise ValueError(f"this agent refills by itself, since it has periods={config.periods}")
        budgets = config.budgets if budgets is None else one_budget(budgets, config.spec)
        horizon = config.horizon if horizon is None else checks.count("horizon", horizon)
        with self._lock:
            rounds.end()
            rounds.accounts.refill([int(amount * UNITS) for amount in budgets], config.carry_over)
            rounds.expect(rounds.clock.round, horizon)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that it knows, open choices included, whole or not at all."""
        with self._saving:
            with self._lock:
                contents = saving.contents(self._rounds, self._has_first_defaults)
            saving.write(Path(path), self._policy, self._rounds.compiled, contents)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        policy: Policy,
        *,
        log: str | os.PathLike[str] | None = None,
    ) -> Agent:
        """Carry on from `save`. It raises ValueError for another policy than the saved one."""
        stored, agent = saving.Stored(Path(path), policy), cls.__new__(cls)
        config = stored.config()
        agent._rounds = stored.rounds(config, agent._set_up(stored.policy, config, log))
        agent._has_first_defaults = stored.has_first_defaults
        return agent
