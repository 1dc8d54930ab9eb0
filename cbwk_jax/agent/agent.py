"""`Agent`: a policy on real traffic, with an account of each budget."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from cbwk_jax.agent import calls, changes, inputs, joining, opening, status
from cbwk_jax.agent.choices import Choice
from cbwk_jax.agent.config import AgentConfig, checked_config, checked_greatest, transposed
from cbwk_jax.agent.joining import OwnOrder
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.agent.store import log_file, saving
from cbwk_jax.agent.store.journal import Journal
from cbwk_jax.agent.store.shared import Store
from cbwk_jax.core import checks
from cbwk_jax.storage.database import Database
from cbwk_jax.storage.places import checked_path
from cbwk_jax.types import Constraint, Policy, Spec

Place = str | os.PathLike[str]
_SILENCE = (
    "choices are expiring without a reward, and teach nothing yet. If silence means failure, as "
    "with clicks, set default_reward=0. If only a sample is graded, nothing is wrong"
)


class Agent:
    """A policy that makes real choices, and receives their outcomes later and in any order.

    It decides as trial 0 of `run_trials` would. Calls from several threads are safe, and a call
    that raises ValueError changes nothing. After an OSError, repeat the call with the same id.

    Args:
        policy: Any policy that does not see the true means.
        spec: The `spec` of an environment or of a log.
        horizon: The number of requests that you expect; with `every`, in one period.
        budgets: A total for each resource, in order or by name. A budget of 0 allows only the free
            arms, and `math.inf` is no limit.
        seed: From 0 to 2³² − 1.
        store: A SQLite file, or a PostgreSQL URL or connection string. The same call creates the
            store or joins it, and all workers that join share the budgets and the outcomes.
        name: Keeps this agent apart from others in the same store.
        every: `"hour"`, `"day"`, `"week"` or `"month"`. The `budgets` are then for one period.
        timezone: The time zone of those periods, such as `"Europe/Paris"`.
        periods: Split the horizon and the budgets into this many periods, as in `run_trials`.
        carry_over: Add a period's unspent budget to the next period.
        constraints: As in `run_trials`, and so is `minimize`. They hold over each period.
        greatest_cost: The most that a choice can cost: one number, `[K]`, `[A, K]` or a dict by arm
            name. Each open choice holds this much, so the budgets are never overspent.
        expire_after: A number of later requests, or a `timedelta`, after which an open choice is
            closed. The amount that it held then counts as spent, until its cost arrives.
        default_reward: The reward to learn if a choice expires without one; by default none.
        default_cost: The cost to book if a choice expires without one; by default its hold.
        explore: The share of choices to make at random, so that other policies can be evaluated on
            the log. Expensive arms are explored less where the budgets are tight.
        past: Outcomes to learn from first, at no charge to the budgets: the result of `read_log`,
            or the arrays `(features, arms, rewards, costs)`.
        encoder: From `envs.encoder` or a log, so that `act` takes a row. The agent stores it.
        log: Without a store, a `.jsonl` file that gains a line for each choice and outcome. After a
            restart, the same call resumes from it. A rotated log is refused, and needs `load`.
        full_sync: Whether each call waits until the store or the log is on the disk. False is
            faster, but a power cut may then lose the latest spending.
        clock: A function to use in place of `time.time`, for tests.

    Examples:
        >>> import cbwk_jax as cb
        >>> env = cb.envs.table(None, [[0.2, 0.9]], [[[0.5], [1.0]]])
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
        store: Place | None = None,
        name: str | None = None,
        every: str | None = None,
        timezone: str = "UTC",
        periods: int | None = None,
        carry_over: bool = False,
        constraints: Sequence[Constraint] | None = None,
        minimize: str | None = None,
        greatest_cost: Any = None,
        expire_after: int | timedelta = 10_000,
        default_reward: float | None = None,
        default_cost: Any = None,
        explore: float = 0.0,
        past: Any = None,
        encoder: Any = None,
        log: Place | None = None,
        full_sync: bool = True,
        clock: Callable[[], float] | None = None,
    ) -> None:
        given: Any = horizon, budgets, seed, periods, carry_over, expire_after, explore, encoder
        given += greatest_cost, default_reward, every, timezone, constraints, minimize
        config = checked_config(replace(AgentConfig(spec, *given), default_cost=default_cost))
        config.check_policy(policy)
        call = policy, config, past, clock or time.time
        if store is not None and log is not None:
            raise ValueError("a store is its own log, which read_log reads; leave log out")
        if store is not None:
            journal = opening.with_store(*call, Database(store, name, full_sync))
        elif log is not None:
            journal = opening.with_log(*call, log_file.checked_log(log), full_sync)
        else:
            journal = opening.in_memory(*call)
        self._use(journal, joining.own_order(config, journal.rounds.config))

    def _use(self, journal: Journal, order: OwnOrder | None = None) -> Agent:
        self._journal, self._order = journal, order
        self._saving, self._has_warned = threading.Lock(), False
        return self

    @property
    def _rounds(self) -> Rounds:
        return self._journal.rounds

    def _config(self, rounds: Rounds) -> AgentConfig:
        """The agent's config, with the arms in this worker's order."""
        return self._order.view(rounds.config) if self._order else rounds.config

    @property
    def spec(self) -> Spec:
        """The current spec. `spec.arm_names[choice.arm]` is the name of a chosen arm."""
        return self._config(self._rounds).spec

    @property
    def rounds(self) -> int:
        """The number of requests so far, including those that were refused."""
        with self._journal as rounds:
            return rounds.clock.round

    @property
    def spent(self) -> list[float]:
        """For each resource, all costs reported so far, plus the holds of expired choices."""
        return self._amounts("spent")

    @property
    def held(self) -> list[float]:
        """For each resource, the amount reserved for this period's open choices."""
        return self._amounts("held")

    @property
    def remaining(self) -> list[float]:
        """For each resource, the part of this period's budget that is neither spent nor held."""
        return self._amounts("remaining")

    def _amounts(self, name: str) -> list[float]:
        with self._journal as rounds:
            calls.keep_time(self._journal)
            return status.amounts(rounds, name)

    @property
    def open_ids(self) -> list[int | str]:
        """The ids of the choices that await a reward or a cost, oldest first."""
        with self._journal as rounds:
            calls.keep_time(self._journal)
            return list(rounds.open)

    def status(self) -> dict[str, Any]:
        """The spending, its pace and the counts of what went wrong, as plain values for JSON."""
        with self._journal as rounds:
            calls.keep_time(self._journal)
            return status.status(rounds)

    def act(
        self,
        features: Any = None,
        *,
        id: str | None = None,
        available: Any = None,
        greatest_cost: Any = None,
        row: int | None = None,
    ) -> Choice:
        """Choose an arm for one request.

        Args:
            features: `[A, d]`; `[d]` for a shared context; None without features; or with an
                `encoder`, a dict of columns.
            id: Your own name for the request. Repeating the call returns the same choice.
            available: `[A]` booleans, or a dict by name. Arms that the dict omits are available,
                and the null arm always is.
            greatest_cost: The most that this request can cost. It overrides the agent's setting,
                and takes the same forms. An arm is left out unless this amount fits in every
                budget, and 0 always fits.
            row: The index of the context, which only `resolving` with a forecast needs.
        """
        id = None if id is None else inputs.checked_own_id(id)
        with self._journal as rounds:
            order, stated = self._order, None
            config = order.view(rounds.config) if order else rounds.config
            features, mask = inputs.checked_features(config, features), config.offered
            if available is not None:
                mask = inputs.checked_mask(config, available)
            if row is not None or rounds.compiled.sees_row:
                row = checks.count("row", row, at_least=0)
            if greatest_cost is not None:
                table: Any = checked_greatest(greatest_cost, config.spec, config.retired)
                stated = transposed(order.rows(table).tolist() if order else table)
            if order:
                features, mask = order.features(features), order.mask(mask)
            choice = calls.act(self._journal, features, mask, row or 0, id, stated)
            if order:
                choice = order.choice(choice)
        if rounds.counts.missing_rewards and not self._has_warned:
            self._has_warned = True
            if config.default_reward is None:
                warnings.warn(_SILENCE, stacklevel=2)
        return choice

    def learn(self, id: int | str, reward: float | None = None, cost: Any = None) -> None:
        """Report a choice's reward, its `cost` in each resource, or both.

        Repeating a value is harmless, and changing one raises ValueError. A cost is booked even if
        its choice has expired or was cancelled. The policy learns from an outcome however late.
        """
        if type(id) is not int:
            id = inputs.checked_id(id)
        with self._journal as rounds:
            reward, cost = inputs.checked_outcome(rounds.config, reward, cost)
            warning = calls.learn(self._journal, id, reward, cost)
        if warning:
            warnings.warn(warning, stacklevel=2)

    def correct(self, id: int | str, *, cost: Any) -> None:
        """Replace a cost that was booked, in the period of its choice.

        The accounts and the log take the new cost. The policy keeps what it learned from the old.
        """
        id = inputs.checked_id(id)
        if cost is None:
            raise ValueError("correct needs a cost")
        with self._journal as rounds:
            checked: Any = inputs.checked_outcome(rounds.config, None, cost)[1]
            warning = calls.correct(self._journal, id, checked)
        if warning:
            warnings.warn(warning, stacklevel=2)

    def cancel(self, id: int | str) -> None:
        """Free the hold of a choice that was not carried out. The policy learns nothing from it."""
        id = inputs.checked_id(id)
        with self._journal:
            calls.cancel(self._journal, id)

    def add_arm(self, name: str, *, greatest_cost: Any = None) -> int:
        """Add an untried arm or offer a retired one again, and return its index.

        The arm needs a `greatest_cost` if the others have one. Adding an arm that is already on
        offer changes nothing. The null arm keeps the last index.
        """
        changes.add_arm(self._journal, name, greatest_cost)
        with self._journal as rounds:
            return self._config(rounds).actions[name]

    def retire_arm(self, name: str) -> None:
        """Stop offering this arm. It keeps its index, and its outcomes can still be reported."""
        changes.retire_arm(self._journal, name)

    def revise(
        self,
        horizon: int | None = None,
        *,
        budgets: Any = None,
        greatest_cost: Any = None,
        expire_after: int | timedelta | None = None,
        default_reward: float | None = None,
        default_cost: Any = None,
        constraints: Sequence[Constraint] | None = None,
    ) -> None:
        """Change the forecast or the given settings, for all workers. Other settings stay.

        Args:
            horizon: The requests to expect in all, counted from the start or from the last refill.
            budgets: As for a new agent. They also replace the current period's budgets, whose
                spending still counts. A budget of 0 also gives up what was carried over.
            greatest_cost: As for a new agent, and so are `expire_after` and the two defaults.
            constraints: They replace all current ones, and hold over the whole of this period.
        """
        given = {"budgets": budgets, "greatest_cost": greatest_cost, "expire_after": expire_after}
        given |= {"default_reward": default_reward, "default_cost": default_cost}
        given |= {"constraints": constraints}
        given = {name: value for name, value in given.items() if value is not None}
        changes.revise(self._journal, self._order, horizon, given)

    def refill(self, budgets: Any = None, *, horizon: int | None = None) -> None:
        """Begin a new period now, by default with the same budgets.

        The default `horizon` is the last period's number of requests, or the median of the last
        seven if that is larger.
        """
        changes.refill(self._journal, budgets, horizon)

    def close(self) -> None:
        """Close the connection to the store, if there is one. The next call opens it again."""
        self._journal.close()

    def save(self, path: Place) -> None:
        """Write the agent's whole state, open choices included, to a file. The write is atomic."""
        path = checked_path("path", path)
        with self._saving:
            with self._journal as rounds:
                contents = saving.contents(rounds, self._journal.position())
            saving.write(path, contents)

    @classmethod
    def open(
        cls,
        store: Place,
        policy: Policy,
        *,
        name: str | None = None,
        explore: float | None = None,
        full_sync: bool = True,
        clock: Callable[[], float] | None = None,
    ) -> Agent:
        """Join a store under its stored settings. A new policy first learns from all the events."""
        if explore is not None:
            explore = float(checks.number("explore", explore, at_least=0, at_most=1))
        checks.kind("policy", policy, Policy, "policies.auto()")
        joined = Store(Database(store, name, full_sync), policy, explore, clock or time.time)
        return cls.__new__(cls)._use(joined)

    @classmethod
    def load(
        cls,
        path: Place,
        policy: Policy,
        *,
        log: Place | None = None,
        store: Place | None = None,
        name: str | None = None,
        full_sync: bool = True,
        clock: Callable[[], float] | None = None,
    ) -> Agent:
        """Resume a saved agent, and apply the events that its log has gained since the save.

        Args:
            path: The file that `save` wrote.
            policy: The policy that the agent was saved with. Any other raises ValueError.
            log: The file to go on logging to.
            store: A new store to move the agent into. Repeating the call joins that store.
            name: As for a new agent, and so are `full_sync` and `clock`.
        """
        path, file = checked_path("path", path), None if log is None else log_file.checked_log(log)
        database = None if store is None else Database(store, name, full_sync)
        journal = opening.from_saved(path, policy, clock or time.time, file, database, full_sync)
        return cls.__new__(cls)._use(journal)
