"""Floors, caps and ratios. Each is one linear row on the outcome y = (reward, costs).

A constraint holds when Σg ≤ 0, where g = row·y − rate. A round that is not played has y = 0.
"""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.component import component, static

USUALLY = 0.95  # a policy is ranked only if it meets its constraints in this share of trials


@component
class Constraint:
    """A floor or a cap, as `at_least` and `at_most` return it."""

    bound: Any
    outcome: str = static()
    per: str | None = static()
    is_floor: bool = static()

    def __str__(self) -> str:
        ratio = "" if self.per is None else f" per {self.per}"
        bound = self.bound if checks.traced(self.bound) else f"{self.bound:.12g}"
        return f"{self.outcome}{ratio} {'>=' if self.is_floor else '<='} {bound}"


def _constraint(outcome: Any, bound: Any, per: Any, is_floor: bool) -> Constraint:
    for name in (outcome, *([] if per is None else [per])):
        if not isinstance(name, str):
            raise TypeError(f'an outcome is "reward" or a resource\'s name, got {name!r}')
    if outcome == per:
        raise ValueError(f"per must name another outcome than {outcome!r}")
    checked = checks.number("bound", bound)
    return Constraint(checked if checks.traced(bound) else float(bound), outcome, per, is_floor)


def at_least(outcome: str, bound: float, *, per: str | None = None) -> Constraint:
    """A floor on an outcome's mean per round, or on the ratio of its sum to that of `per`.

    Args:
        outcome: `"reward"`, or a resource's name.
        bound: In the outcome's units per round or, with `per`, per unit of that other outcome.
        per: Another outcome, whose sum should not be negative.

    Examples:
        >>> import cbwk_jax as cb
        >>> env = cb.envs.table(None, [[0.5]], [[[1.0]]])
        >>> floor = [cb.at_least("reward", 0.75)]
        >>> cb.run_trials(env, cb.policies.fixed(0), 8, [99], constraints=floor).violation.item()
        2.0
    """
    return _constraint(outcome, bound, per, True)


def at_most(outcome: str, bound: float, *, per: str | None = None) -> Constraint:
    """A cap, with the same arguments as `at_least`. Unlike a budget, it never stops a run."""
    return _constraint(outcome, bound, per, False)


class Row(NamedTuple):
    """A constraint's targets, of which the reward is number 0. The `sign` is −1 for a floor."""

    outcome: int
    per: int | None
    sign: int


@component
class Constraints:
    """A run's C constraints and its objective, as `spec.constraints` holds them.

    Its methods take outcomes with the targets first, as `[1 + K, ...]`.

    Attributes:
        bounds: `[C]`, as they were given.
        minimized: The target whose sum is minimized, or None if the reward is maximized.
    """

    bounds: Array
    rows: tuple[Row, ...] = static()
    minimized: int | None = static(default=None)

    @property
    def count(self) -> int:
        """C, the number of constraints."""
        return len(self.rows)

    @property
    def rates(self) -> Array:
        """`[C]`: the most that row·y may average per round. It is 0 for a ratio."""
        return self.bounds * np.array([row.sign * (row.per is None) for row in self.rows], np.int8)

    def uses(self, outcome: Any) -> Any:
        """row·y, `[C, ...]`. It is minus the outcome for a floor, and y − bound·per for a ratio."""
        xp = np if isinstance(outcome, np.ndarray) and not checks.traced(self) else jnp
        return xp.stack(
            [
                sign * (outcome[own] if per is None else outcome[own] - bound * outcome[per])
                for (own, per, sign), bound in zip(self.rows, self.bounds, strict=True)
            ]
        )

    def gain(self, outcome: Any) -> Any:
        """The objective, signed so that more is better."""
        return outcome[0] if self.minimized is None else -outcome[self.minimized]

    def slack(self, sums: Array, rounds: Any) -> Array:
        """−Σg `[C]`, from the `sums` of so many `rounds`: `[1 + K]`, or `[1 + K, runs]`."""
        return (self.rates * rounds - self.uses(sums).T).T

    def violation(self, sums: Any, rounds: Any) -> Array:
        """[Σg]⁺ `[C]`. An excess within the rounding error of the sums counts as 0."""
        excess, xp = -self.slack(sums, rounds), np if isinstance(sums, np.ndarray) else jnp
        size = xp.stack([abs(sums[row.outcome]) for row in self.rows])
        return xp.where(excess <= 2 * jnp.finfo(self.bounds.dtype).eps * size, 0.0, excess)

    def ranges(self, ranges: Array) -> Array:
        """`[C, 2]`, bounds on each row·y, if each target is 0 or lies within these ranges."""
        ends = self.uses(jnp.eye(len(ranges)))[..., None] * ranges
        low, high = ends.min(axis=2).sum(axis=1), ends.max(axis=2).sum(axis=1)
        return jnp.stack([jnp.minimum(low, 0.0), jnp.maximum(high, 0.0)], axis=1)

    def spelled(self, resources: Sequence[str]) -> list[Constraint]:
        """The constraints as the user stated them, with bounds in the working precision."""
        names, bounds = ["reward", *resources], np.asarray(self.bounds).astype(str).astype(float)
        return [
            Constraint(float(bound), names[own], None if per is None else names[per], sign < 0)
            for (own, per, sign), bound in zip(self.rows, bounds, strict=True)
        ]

    def labels(self, resources: Sequence[str]) -> dict[str, Any]:
        """The names that results give to the constraints and the objective, ready for JSON."""
        minimized = None if self.minimized is None else resources[self.minimized - 1]
        return {"constraints": list(map(str, self.spelled(resources))), "minimize": minimized}

    def only(self, n: int, last_bound: float) -> Constraints:
        """The first n constraints, with another bound on the last of them."""
        bounds: Any = np.append(self.bounds[: n - 1], last_bound).astype(self.bounds.dtype)
        return replace(self, bounds=bounds, rows=self.rows[:n])


def _target(what: str, name: Any, resources: Sequence[str], has_reward: bool = True) -> int:
    names = [*["reward"] * has_reward, *resources]
    if names.count(name) > 1:
        raise ValueError(
            f"{what} {name!r} could be the reward or the resource; rename the resource"
        )
    return names.index(checks.choice(what, name, names)) + (not has_reward)


def checked_constraints(given: Any, minimize: Any, resources: Sequence[str]) -> Constraints | None:
    """Check the user's `constraints` and `minimize`, for resources with these names."""
    given = [] if given is None else [given] if isinstance(given, Constraint) else given
    if not isinstance(given, list | tuple) or not all(isinstance(x, Constraint) for x in given):
        raise TypeError(
            f'constraints must be a list like [at_least("reward", 0.9)], got {reprlib.repr(given)}'
        )
    minimized = None if minimize is None else _target("minimize", minimize, resources, False)
    if not given:
        if minimized is not None:
            raise ValueError(
                "minimize needs a constraint, or the best policy would do nothing; add one like "
                'constraints=[at_least("reward", 0.9)]'
            )
        return None
    rows = tuple(
        Row(
            _target("a constraint's outcome", x.outcome, resources),
            None if x.per is None else _target("a constraint's per", x.per, resources),
            -1 if x.is_floor else 1,
        )
        for x in given
    )
    for repeated in (x for i, x in enumerate(given) if rows[i] in rows[:i]):
        raise ValueError(f"constraints hold two bounds like {repeated}; keep the tighter one")
    bounds = [x.bound for x in given]
    return Constraints(checks.array("bounds", bounds), rows, minimized)
