"""Grids of parameter values, and grouping policies that can share one `vmap`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np

from cbwk_jax.core.labels import variant_name
from cbwk_jax.types import Policy


@dataclass(frozen=True)
class Variant:
    """One policy of a sweep. Its `family` is the name that the user gave to it or to its grid.

    A tuned variant may play any point of its `tuning`, and `policy` is only the first of those.
    """

    family: str
    parameters: dict[str, Any]
    policy: Policy
    tuning: Tuning | None = None

    @property
    def candidates(self) -> list[Variant]:
        """Every policy that this variant may play."""
        if self.tuning is None:
            return [self]
        return [Variant(self.family, *point) for point in self.tuning.grid.points]

    @property
    def name(self) -> str:
        return variant_name(self.family, self.parameters)


@dataclass(frozen=True)
class Grid:
    points: list[tuple[dict[str, Any], Policy]]

    is_only_for_tuning: ClassVar[bool] = False

    def chosen(self, choice: dict[str, Any]) -> tuple[dict[str, Any], Policy]:
        """The parameters and the policy of a choice that `tune` made."""
        return self.points[choice["place"]]


@dataclass(frozen=True)
class Tuning:
    grid: Grid
    n_trials: int | None


def grid(make: Callable[..., Policy], /, **values: Any) -> Grid:
    """A policy for every combination of the values. Pass it to `sweep` in place of one policy.

    Combinations that differ only in numbers run in one `vmap`, and compile once. In the result
    each is a policy, and each parameter a coordinate along `policy`.

    Examples:
        >>> import cbwk_jax as cb
        >>> def make(beta, v_scale):
        ...     return cb.policies.aupd(cb.oracles.ridge(beta=beta), v_scale=v_scale)
        >>> policies = {"aupd": cb.grid(make, beta=[0, 0.3], v_scale=[0.1, 1])}
    """
    axes = {}
    for key, given in values.items():
        axes[key] = np.asarray(given).tolist()
        if np.ndim(given) != 1 or not axes[key] or np.asarray(given).dtype.kind not in "biufU":
            raise ValueError(
                f"grid values for {key} must be a list of numbers or names, got {given!r}"
            )
        if isinstance(axes[key][0], str):  # NumPy would make text of the numbers among names
            axes[key] = [np.asarray(value).item() for value in given]
    points = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    return Grid([(point, make(**point)) for point in points])


def _variants(family: str, entry: Any) -> list[Variant]:
    if isinstance(entry, Tuning):
        return [Variant(family, {}, entry.grid.points[0][1], entry)]
    if isinstance(entry, Grid) and entry.is_only_for_tuning:
        raise TypeError(f"policies[{family!r}] is a space, so pass it as tune(space)")
    points = entry.points if isinstance(entry, Grid) else [({}, entry)]
    return [Variant(family, *point) for point in points]


def expand(policies: Any) -> list[Variant]:
    if not isinstance(policies, Mapping) or not policies:
        raise ValueError("policies must be a dict of names and policies, like {'aupd': policy}")
    variants = [v for family, entry in policies.items() for v in _variants(str(family), entry)]
    for names in [v.name for v in variants], [c.name for c in candidates(variants)]:
        if len(set(names)) < len(names):
            raise ValueError(f"policies holds {max(names, key=names.count)!r} twice")
    return variants


def candidates(variants: list[Variant]) -> list[Variant]:
    return [candidate for variant in variants for candidate in variant.candidates]


def stack_alike(variants: list[Variant]) -> list[tuple[list[Variant], Policy]]:
    """Group adjacent variants of a grid that differ only in their leaves, and stack the leaves."""

    def form(variant: Variant) -> Any:
        leaves, structure = jax.tree.flatten(variant.policy)
        return variant.family, structure, [np.shape(x) for x in leaves] or variant.name

    groups = [list(group) for _, group in itertools.groupby(variants, form)]
    return [
        (group, jax.tree.map(lambda *leaves: np.stack(leaves), *(v.policy for v in group)))
        if len(group) > 1
        else (group, group[0].policy)
        for group in groups
    ]
