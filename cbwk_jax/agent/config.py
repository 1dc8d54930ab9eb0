"""An agent's settings, and the checks that bring a caller's arguments into their stored form."""

from __future__ import annotations

import contextlib
import functools
import reprlib
import zoneinfo
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np

from cbwk_jax.agent.accounts.account import UNITS
from cbwk_jax.agent.learning import out_of_range
from cbwk_jax.agent.learning.transitions import as_live
from cbwk_jax.agent.timing import calendar
from cbwk_jax.agent.timing.shared_time import LEAST_TOLERANCE
from cbwk_jax.core import checks
from cbwk_jax.core.labels import action_labels, arm_labels, by_name, by_resource, is_labelled
from cbwk_jax.data.tables.encoder import Encoder
from cbwk_jax.engine.edits import notice_policy_edits
from cbwk_jax.engine.job import check_policy, checked_problem, one_budget, with_constraints
from cbwk_jax.storage.events import features_shape
from cbwk_jax.types import Constraint, Problem, Spec

LONGEST_WAIT = 10**6  # requests before a choice expires, which also bounds the open choices
LARGEST = 1e15  # a value past this would overflow the policy's sums
_NOT_SETTINGS = ("spec", "encoder", "explore", "n_past", "retired")


@dataclass(frozen=True)
class AgentConfig:
    """The checked arguments of `Agent`. Either `expire_after` or `expire_seconds` is None.

    `budgets` has the huge amount from `Spec.finite` in place of ∞, `greatest_cost` is `[A, K]`, and
    `constraints` lists the fields of each `Constraint`. `n_past` counts the rows of past data.
    """

    spec: Spec
    horizon: int
    budgets: list[float]
    seed: int
    periods: int
    carry_over: bool
    expire_after: int | None
    explore: float
    encoder: Encoder | None
    greatest_cost: list[list[float]] | None
    default_reward: float | None
    every: str | None
    timezone: str
    constraints: list[list[Any]] | None = None
    minimize: str | None = None
    expire_seconds: float | None = None
    n_past: int = 0
    default_cost: list[float] | None = None
    retired: Sequence[str] = ()

    def settings(self) -> dict[str, Any]:
        """The settings that all workers share, as plain values for JSON."""
        return {x: getattr(self, x) for x in self.__dataclass_fields__ if x not in _NOT_SETTINGS}

    def problem(self) -> Problem:
        horizon = checks.count("horizon", self.horizon)
        spec = with_constraints(as_live(self.spec), self.stated_constraints, self.minimize)
        budgets = np.asarray(spec.positive(np.array(self.budgets), horizon))
        stacked = checked_problem(spec, horizon, [budgets], self.periods, self.carry_over)
        return replace(stacked, budgets=stacked.budgets[0], stop="skip")

    @property
    def stated_constraints(self) -> list[Constraint]:
        return [Constraint(*fields) for fields in self.constraints or ()]

    def is_unlimited(self, resource: int, limit: int) -> bool:
        """Whether an account's `limit` is so large that it must come from an infinite budget."""
        return bool(2 * self.periods * limit / UNITS >= self.spec.finite(np.inf)[resource])

    def check_policy(self, policy: Any) -> None:
        check_policy("policy", policy, problem := self.problem(), has_means=False)
        notice_policy_edits(policy, problem)

    @functools.cached_property
    def share(self) -> list[int]:
        """One period's share of each budget, in `UNITS`."""
        return [int(amount * UNITS) // self.periods for amount in self.budgets]

    @property
    def stated(self) -> list[Any]:
        """For each resource, the list of the arms' greatest costs, or None."""
        if self.greatest_cost is None:
            return [None] * len(self.budgets)
        return transposed(self.greatest_cost)

    @functools.cached_property
    def labels(self) -> list[str]:
        return action_labels(self.spec)

    @functools.cached_property
    def actions(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.labels)}

    def without(self, arms: Sequence[str]) -> bytes:
        """A mask with a byte for each action: 0 for these arms, and 1 for the others."""
        return bytes(name not in arms for name in self.labels) if arms else b"\1" * len(self.labels)

    @functools.cached_property
    def offered(self) -> bytes:
        return self.without(self.retired)

    @functools.cached_property
    def tolerance(self) -> float | None:
        """The seconds by which a clock may be off, or None if no setting depends on the time."""
        spans = calendar.LENGTHS.get(self.every or ""), self.expire_seconds
        return max(min(filter(None, spans)), LEAST_TOLERANCE) if any(spans) else None

    @functools.cached_property
    def scales(self) -> list[float]:
        return np.asarray(self.spec.scales, float).tolist()

    @functools.cached_property
    def features_shape(self) -> tuple[int, ...]:
        return features_shape(self.spec)

    @functools.cached_property
    def fences(self) -> list[tuple[float, float]]:
        return out_of_range.fences(self.spec)


def by_arm(what: str, given: Any, spec: Spec, retired: Sequence[str], absent: Any = 0.0) -> Any:
    """As `by_name`, but retired arms may be left out."""
    if retired and is_labelled(given):
        given = dict.fromkeys(retired, absent) | {str(name): x for name, x in given.items()}
    return by_name(what, given, arm_labels(spec))


def checked_greatest(
    greatest: Any, spec: Spec, retired: Sequence[str] = ()
) -> list[list[float]] | None:
    """Return an `[A, K]` table. A dict may be by arm, by resource, or by both in either order."""
    a, k, arms, what = spec.n_arms, spec.n_resources, arm_labels(spec), "greatest_cost"

    def numbers(value: Any) -> np.ndarray:
        """Plain numbers skip the slow general check, since this may run on every request."""
        with contextlib.suppress(TypeError, ValueError):
            found = np.asarray(value)
            if found.dtype.kind in "iuf" and all(0 <= x < LARGEST for x in found.ravel().tolist()):
                return found.astype(float)
        checks.array(what, value, at_least=0)
        return np.asarray(value, float)

    def of_one(value: Any, n: int) -> list[float]:
        if (found := numbers(value)).shape not in ((), (n,)):
            shape = list(found.shape)
            raise ValueError(f"each entry of {what} must be 1 or {n} numbers, got {shape}")
        return found.tolist() if found.ndim else [found.item()] * n

    if greatest is None:
        return None
    if is_labelled(greatest):
        keys = set(map(str, greatest.keys()))
        if keys & set(arms) or not (len(keys) == k or keys & set(spec.resource_names or ())):
            own = {name: value for name, value in greatest.items() if str(name) in arms}
            rows = by_arm(what, own, spec, retired)
            return [of_one(by_resource(what, x, spec.resource_names, k), k) for x in rows]
        columns = by_resource(what, greatest, spec.resource_names, k)
        return transposed([of_one(by_arm(what, x, spec, retired), a) for x in columns])
    if (shape := (table := numbers(greatest)).shape) not in ((), (k,), (a, k), *[(a,)] * (k == 1)):
        raise ValueError(f"{what} must have shape [], [{k}] or [{a}, {k}], got {list(shape)}")
    return (np.zeros((a, k)) + table.reshape(-1, k if shape else 1)).tolist()


def transposed(table: list[list[float]]) -> list[list[float]]:
    return list(map(list, zip(*table, strict=True)))


def _checked_default_cost(cost: Any, spec: Spec) -> list[float]:
    k, limits = spec.n_resources, {"at_least": -LARGEST, "at_most": LARGEST}
    cost = by_resource("default_cost", cost, spec.resource_names, k)
    if (shape := checks.array("default_cost", cost, **limits).shape) not in ((), (k,)):  # type: ignore[arg-type]
        raise ValueError(f"default_cost must have shape [] or [{k}], got {list(shape)}")
    return np.broadcast_to(np.asarray(cost, float), k).tolist()


def _checked_constraints(stated: Any, spec: Spec, minimize: str | None) -> list[list[Any]] | None:
    with_constraints(spec, stated, minimize)
    each = [stated] if isinstance(stated, Constraint) else stated or ()
    return [list(astuple(x)) for x in each] or None  # type: ignore[call-overload]


def checked_budgets(budgets: Any, spec: Spec) -> list[float]:
    return spec.finite(np.array(one_budget(budgets, spec))).tolist()


def checked_changes(config: AgentConfig, given: dict[str, Any]) -> dict[str, Any]:
    """Check and convert those of the `given` settings that `revise` can change."""
    spec, found = config.spec, dict(given)
    if "budgets" in given:
        found["budgets"] = checked_budgets(given["budgets"], spec)
    if "greatest_cost" in given:
        found["greatest_cost"] = checked_greatest(given["greatest_cost"], spec, config.retired)
    if "constraints" in given:
        found["constraints"] = _checked_constraints(given["constraints"], spec, config.minimize)
    if (cost := given.get("default_cost")) is not None:
        found["default_cost"] = _checked_default_cost(cost, spec)
        is_unset = config.default_reward is None and given.get("default_reward") is None
        if spec.auction and is_unset and not any(found["default_cost"]):
            found["default_reward"] = 0.0  # a bid that cost nothing was lost
    if (reward := given.get("default_reward")) is not None:
        checks.number("default_reward", reward, at_least=-LARGEST, at_most=LARGEST)
        found["default_reward"] = float(reward)
    if isinstance(wait := given.get("expire_after"), timedelta):
        checks.number("expire_after, in seconds,", wait.total_seconds(), above=0)
        found |= {"expire_after": None, "expire_seconds": wait.total_seconds()}
    elif "expire_after" in given:
        wait = checks.count("expire_after, if not a timedelta,", wait, at_most=LONGEST_WAIT)
        found |= {"expire_after": wait, "expire_seconds": None}
    return found


def _check_calendar(config: AgentConfig) -> None:
    if config.every is not None:
        checks.choice("every", config.every, tuple(calendar.LENGTHS))
        if config.periods > 1:
            raise ValueError("periods go by requests and every by the calendar, so give only one")
    try:
        zoneinfo.ZoneInfo(config.timezone)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"timezone must be like Europe/Paris, got {config.timezone!r}") from None


def checked_config(config: AgentConfig) -> AgentConfig:
    """Check a config that holds the caller's raw arguments, and return it in the stored form."""
    checks.kind("spec", config.spec, Spec, "env.spec")
    checks.number("explore", config.explore, at_least=0, at_most=1)
    if config.encoder is not None and not isinstance(config.encoder, Encoder):
        raise TypeError(
            f"encoder must be envs.encoder(env) or a log's, got {reprlib.repr(config.encoder)}"
        )
    config = replace(config, **checked_changes(config, config.settings()))
    problem = config.problem()
    config = replace(
        config,
        horizon=problem.horizon,
        seed=int(checks.word("seed", config.seed)),
        periods=problem.periods or 1,
        carry_over=bool(config.carry_over),
        explore=float(config.explore),
        timezone=str(config.timezone),
    )
    _check_calendar(config)
    return config
