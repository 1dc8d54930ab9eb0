"""`Agent`: a policy on real traffic, with an account of each budget."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from cbwk_jax.agent import arms, calls, inputs, log_file, saving, status
from cbwk_jax.agent import store as shared
from cbwk_jax.agent.choices import Choice
from cbwk_jax.agent.config import (
    AgentConfig,
    checked_budgets,
    checked_changes,
    checked_config,
    checked_greatest,
)
from cbwk_jax.agent.journal import Journal, fresh_id
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.agent.starting import new_rounds
from cbwk_jax.agent.warm_start import checked_past
from cbwk_jax.core import checks
from cbwk_jax.core.labels import NULL_ARM
from cbwk_jax.data.database import Database
from cbwk_jax.data.events import FORMAT, Event, spec_as_json
from cbwk_jax.types import Constraint, Policy, Scaling, Spec

Place = str | os.PathLike[str]
_SILENCE = (
    "choices are expiring without a reward, and teach nothing. If silence means failure, as with "
    "clicks, set default_reward=0. If rewards are only late, raise expire_after"
)


class Agent:
    """A policy that makes real choices, and hears of their outcomes later and in any order.

    It plays as trial 0 of `run_trials` would. Calls from several threads are safe, and one that
    raises ValueError changes nothing. After an OSError, repeat the call with the same id.

    Args:
        policy: Any that does not see true means.
        spec: An environment's, or a log's.
        horizon: The number of requests that you expect; with `every`, in one period.
        budgets: A total for each resource, in order or by name. A budget of 0 leaves the free arms,
            and `math.inf` is no limit.
        seed: From 0 to 2³² − 1.
        store: A SQLite file or a PostgreSQL URL. The same call creates it or joins it, and all who
            join share the budgets and the outcomes.
        every: `"hour"`, `"day"`, `"week"` or `"month"`. The `budgets` are then one period's.
        timezone: In which those periods begin, such as `"Europe/Paris"`.
        periods: As in `run_trials`, by requests.
        carry_over: Add what a period leaves to the next.
        constraints: As in `run_trials`, like `minimize`. They hold over each period.
        greatest_cost: One number or `[K]`; or for each arm, as `[A, K]` or a dict by name. It is
            held for each open choice, so the budgets are never overspent.
        expire_after: So many more requests, or a `timedelta`. A choice that is still open is then
            closed, and until its cost comes, what it held counts as spent.
        default_reward: What a choice teaches if it expires without a reward; by default nothing.
        explore: The share of choices to make at random, so that the log can judge other policies.
            Expensive arms get less of it where the budgets are tight.
        past: Outcomes to learn from first, unpaid: a `read_log`, or arrays of
            `(features, arms, rewards, costs)`.
        encoder: From `envs.encoder` or a log. `act` then takes a row, and the agent keeps it.
        log: Without a store, a `.jsonl` file that gains a line for each choice and outcome.
        clock: In place of `time.time`, for tests.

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
        every: str | None = None,
        timezone: str = "UTC",
        periods: int | None = None,
        carry_over: bool = False,
        constraints: Sequence[Constraint] | None = None,
        minimize: str | None = None,
        greatest_cost: Any = None,
        expire_after: int | timedelta = 10_000,
        default_reward: float | None = None,
        explore: float = 0.0,
        past: Any = None,
        encoder: Any = None,
        log: Place | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        given: Any = horizon, budgets, seed, periods, carry_over, expire_after, explore, encoder
        given += greatest_cost, default_reward, every, timezone, constraints, minimize
        config, now = checked_config(AgentConfig(spec, *given)), clock or time.time
        config.checked_policy(policy)
        if store is not None and log is not None:
            raise ValueError("a store is its own log, which read_log reads; leave log out")
        path = None if log is None else log_file.checked_log(log)
        samples = None if past is None else checked_past(past, spec)
        if samples is not None:
            scaling = spec.scaling or Scaling.of(samples.features[:, None])
            config = replace(config, spec=replace(spec, scaling=scaling), n_past=len(samples.arm))
        if store is None:
            rounds = new_rounds(policy, config, samples, now())
            self._use(_journal(rounds, now, path, saving.new_position(), []))
            return
        if (database := Database(store)).start() is None:
            shared.create(database, new_rounds(policy, config, samples, now()), now(), samples)
        self._use(joined := shared.Store(database, policy, config.explore, now))
        joined.check_settings(config)
        joined.close()  # a server may fork next

    def _use(self, journal: Journal) -> Agent:
        self._journal, self._saving, self._has_warned = journal, threading.Lock(), False
        return self

    @property
    def _rounds(self) -> Rounds:
        return self._journal.rounds

    @property
    def spec(self) -> Spec:
        """Its `arm_names` name the choices."""
        return self._rounds.config.spec

    @property
    def rounds(self) -> int:
        """The requests so far, answered or not."""
        with self._journal as rounds:
            return rounds.clock.round

    @property
    def spent(self) -> list[float]:
        """For each resource, the costs heard since the start, and the holds of expired choices."""
        return self._amounts("spent")

    @property
    def held(self) -> list[float]:
        """What is kept back for this period's open choices."""
        return self._amounts("held")

    @property
    def remaining(self) -> list[float]:
        """What this period has neither spent nor held."""
        return self._amounts("remaining")

    def _amounts(self, name: str) -> list[float]:
        with self._journal as rounds:
            calls.keep_time(self._journal)
            return status.amounts(rounds, name)

    @property
    def open_ids(self) -> list[int | str]:
        """The choices that await a reward or a cost, oldest first."""
        with self._journal as rounds:
            calls.keep_time(self._journal)
            return list(rounds.open)

    def status(self) -> dict[str, Any]:
        """The money, the pace and the counts of what went wrong, as plain values for JSON."""
        with self._journal as rounds:
            calls.keep_time(self._journal)
            return status.status(rounds)

    def act(
        self,
        features: Any = None,
        *,
        id: str | None = None,
        available: Any = None,
        row: int | None = None,
    ) -> Choice:
        """Choose an arm for one request.

        Args:
            features: `[A, d]`; `[d]` for a shared context; None without features; or with an
                `encoder`, a dict of columns.
            id: Your own name for the request. The same call again returns the same choice.
            available: `[A]` booleans, or a dict in which an arm that is not named is available.
                The null arm always is.
            row: The context's, which only `resolving` with a forecast needs.
        """
        id = None if id is None else inputs.checked_own_id(id)
        with self._journal as rounds:
            config = rounds.config
            features = inputs.checked_features(config, features)
            mask = config.every_action
            if available is not None:
                mask = inputs.checked_mask(config, available)
            if row is not None or rounds.compiled.sees_row:
                row = checks.count("row", row, at_least=0)
            choice = calls.act(self._journal, features, mask, row or 0, id)
        if rounds.counts.missing_rewards and not self._has_warned:
            self._has_warned = True
            if config.default_reward is None:
                warnings.warn(_SILENCE, stacklevel=2)
        return choice

    def learn(self, id: int | str, reward: float | None = None, cost: Any = None) -> None:
        """Report a choice's reward, its `cost` in each resource, or both.

        The same values again are harmless, and other values raise ValueError. A cost is booked
        even if its choice has expired or was cancelled.
        """
        if type(id) is not int:
            id = inputs.checked_id(id)
        with self._journal as rounds:
            reward, cost = inputs.checked_outcome(rounds.config, reward, cost)
            warning = calls.learn(self._journal, id, reward, cost)
        if warning:
            warnings.warn(warning, stacklevel=2)

    def cancel(self, id: int | str) -> None:
        """Free the hold of a choice that was never carried out. It teaches nothing."""
        id = inputs.checked_id(id)
        with self._journal:
            calls.cancel(self._journal, id)

    def add_arm(self, name: str, *, greatest_cost: Any = None) -> int:
        """Add an untried arm, unless it is there already, and return its index.

        It needs a `greatest_cost` if the others have one. The null arm stays the last.
        """
        if not isinstance(name, str) or name in ("", NULL_ARM):
            raise ValueError(f"an arm's name must be a str other than {NULL_ARM}, got {name!r}")
        with self._journal as rounds:
            data, copy = _new_arm(rounds.config, name, greatest_cost), replace(rounds)
        if data:  # it compiles outside the lock, so that no request waits for that
            arms.grown(copy, *data)
        with self._journal as rounds:
            if data := _new_arm(rounds.config, name, greatest_cost):
                own = {"format": FORMAT, "spec": spec_as_json(data[0]), "greatest_cost": data[1]}
                self._journal.record(Event("arm", self._journal.now(), None, own))
            return rounds.config.actions[name]

    def revise(
        self,
        horizon: int | None = None,
        *,
        budgets: Any = None,
        greatest_cost: Any = None,
        expire_after: int | timedelta | None = None,
        default_reward: float | None = None,
    ) -> None:
        """Change the forecast or these settings, for all workers. What is not given stays.

        Args:
            horizon: The requests to expect in all, counted from the start or from the last refill.
            budgets: As for a new agent. They replace this period's too, and its spending stands.
            greatest_cost: As for a new agent, like `expire_after` and `default_reward`.
        """
        given = {"budgets": budgets, "greatest_cost": greatest_cost}
        given |= {"expire_after": expire_after, "default_reward": default_reward}
        with self._journal as rounds:
            if horizon is not None:
                horizon = checks.count("horizon", horizon, at_least=rounds.config.periods)
            changes = {name: value for name, value in given.items() if value is not None}
            calls.revise(self._journal, horizon, checked_changes(rounds.config.spec, changes))

    def refill(self, budgets: Any = None, *, horizon: int | None = None) -> None:
        """Begin a new period now, by default with the same budgets.

        The default `horizon` is the last period's number of requests, or the median of the last
        seven if that is larger.
        """
        horizon = None if horizon is None else checks.count("horizon", horizon)
        with self._journal as rounds:
            config = rounds.config
            if config.periods > 1 or config.every:
                rule = f"every={config.every!r}" if config.every else f"periods={config.periods}"
                raise ValueError(f"this agent refills by itself, since it has {rule}")
            given = config.budgets if budgets is None else budgets
            calls.refill(self._journal, checked_budgets(given, config.spec), horizon)

    def close(self) -> None:
        """Close the connection to the store, if there is one. The next call opens it again."""
        self._journal.close()

    def save(self, path: Place) -> None:
        """Write all that it knows, open choices included, whole or not at all."""
        with self._saving:
            with self._journal as rounds:
                contents = saving.contents(rounds, self._journal.position())
            saving.write(Path(path), contents)

    @classmethod
    def open(
        cls,
        store: Place,
        policy: Policy,
        *,
        explore: float | None = None,
        clock: Callable[[], float] | None = None,
    ) -> Agent:
        """Join a store with its own settings. A new policy first learns from all its events."""
        if explore is not None:
            explore = float(checks.number("explore", explore, at_least=0, at_most=1))
        checks.kind("policy", policy, Policy, "policies.auto()")
        joined = shared.Store(Database(store), policy, explore, clock or time.time)
        return cls.__new__(cls)._use(joined)

    @classmethod
    def load(
        cls,
        path: Place,
        policy: Policy,
        *,
        log: Place | None = None,
        store: Place | None = None,
        clock: Callable[[], float] | None = None,
    ) -> Agent:
        """Carry on from `save`, and from what its log has recorded since.

        It raises ValueError for another policy than the saved one.

        Args:
            path: The saved file.
            policy: The one that it was saved with.
            log: The file to go on logging to.
            store: A new store to move into. The same call again joins it.
            clock: As for a new agent.
        """
        stored, now = saving.read(Path(path)), clock or time.time
        file, position = None if log is None else log_file.checked_log(log), dict(stored.log)
        database = None if store is None else Database(store)
        if database is None or database.start() is None:
            rounds = stored.rounds(policy)
            for each in filter(None, dict.fromkeys([position["path"], file and str(file)])):
                own = position["agent"], position["number"]
                position["number"] = log_file.recover(rounds, Path(each), *own)
            rounds.next_id = max(rounds.next_id, fresh_id())
            if database is None:
                earlier = [] if position["number"] else stored.earlier
                return cls.__new__(cls)._use(_journal(rounds, now, file, position, earlier))
            shared.create(database, rounds, now(), origin=stored.hash, earlier=stored.earlier)
        if (start := database.start()) is None or start.data["origin"] != stored.hash:
            raise ValueError(f"the store {database.name} holds another agent than {path}")
        return cls.__new__(cls)._use(shared.Store(database, policy, None, now))


def _journal(
    rounds: Rounds, now: Callable[[], float], log: Path | None, position: Any, earlier: list[Event]
) -> Journal:
    if log is not None:
        return log_file.LogFile(rounds, now, log, position["agent"], position["number"], earlier)
    journal = Journal(now)
    journal.rounds = rounds
    return journal


def _new_arm(config: AgentConfig, name: str, greatest: Any) -> tuple[Spec, Any] | None:
    """The spec with this arm, and its greatest costs; None if it has the arm already."""
    if name in config.actions:
        return None
    if (greatest is None) != (config.greatest_cost is None):
        raise ValueError("a new arm needs a greatest_cost if the others have one, and only then")
    alone = replace(config.spec, n_arms=1, arm_names=(name,))
    stated = checked_greatest(greatest, alone)
    return arms.spec_with_arm(config, name), stated and stated[0]
