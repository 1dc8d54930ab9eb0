"""Spaces of parameters. A search sees one as a vector, its *position*, in which ranges are ±1."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from cbwk_jax.core import checks
from cbwk_jax.sweeps.grids import Grid
from cbwk_jax.types import Policy

_REACH = 10.0  # an unbounded parameter is checked this far from its start
_EDGE = 0.98


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_log: bool = False

    def at(self, position: Any) -> Any:
        """The value at a position from −1 to 1. It is exactly `low` or `high` at the ends."""
        share = (position + 1) / 2
        if self.is_log:
            return self.low ** (1 - share) * self.high**share
        return self.low * (1 - share) + self.high * share


def _checked_range(name: str, low: Any, high: Any, is_log: bool) -> Range:
    for end in low, high:
        checks.number(f"each end of {name}", end, **({"above": 0} if is_log else {}))
    if not low < high:
        raise ValueError(f"{name} must run from low to high, got {low} and {high}")
    return Range(float(low), float(high), is_log)


def log_range(low: float, high: float) -> Range:
    """A range for `space` in which equal ratios count alike, as suits a step size or a scale."""
    return _checked_range("log_range", low, high, True)


@dataclass(frozen=True, eq=False)
class Space(Grid):
    """Its `points` are only those that were checked: the start, and the ends of each parameter.

    Attributes:
        first: Each parameter's start, which is a position of 0 for one of the `ranges`.
    """

    make: Callable[..., Policy]
    first: dict[str, Any]
    ranges: dict[str, Range]

    is_only_for_tuning = True

    @functools.cached_property
    def _flat(self) -> tuple[Any, Callable[[Any], dict[str, Any]]]:
        return ravel_pytree(self.first)

    @property
    def start(self) -> np.ndarray:
        return np.asarray(self._flat[0])

    @property
    def is_bounded(self) -> np.ndarray:
        flags = {
            name: jax.tree.map(lambda x, name=name: np.full(np.shape(x), name in self.ranges), own)
            for name, own in self.first.items()
        }
        return np.asarray(ravel_pytree(flags)[0])

    def parameters(self, position: Any) -> dict[str, Any]:
        """Unless they are traced, numbers are Python's, and arrays are NumPy's."""
        found = self._flat[1](jnp.asarray(position, self.start.dtype))
        if not checks.traced(found):
            found = jax.tree.map(lambda x: np.asarray(x) if x.ndim else x.item(), found)
        return {
            x: self.ranges[x].at(found[x]) if x in self.ranges else found[x] for x in self.first
        }

    def chosen(self, choice: dict[str, Any]) -> tuple[dict[str, Any], Policy]:
        parameters = self.parameters(choice["position"])
        return parameters, self.make(**parameters)

    def edges(self, position: Any) -> list[str]:
        found = self._flat[1](jnp.asarray(position, self.start.dtype))
        return [name for name in self.ranges if abs(found[name]) > _EDGE]

    def stacking(self) -> Callable[[np.ndarray], Policy]:
        """A function from positions `[n, size]` to a policy whose leaves have a leading axis.

        Each is traced anew, since `make` may read a value that has changed.
        """
        return jax.jit(jax.vmap(lambda position: self.make(**self.parameters(position))))


def _is_pair_of_numbers(given: Any) -> bool:
    is_pair = type(given) is tuple and len(given) == 2
    return is_pair and jax.tree_util.all_leaves(given) and not any(map(np.ndim, given))


def _checked_points(unchecked: Space) -> list[tuple[dict[str, Any], Policy]]:
    """A factory does not check traced values, so each bound is tried here."""
    start = unchecked.parameters(unchecked.start)
    first = checks.kind("make's result", unchecked.make(**start), Policy, "a policy")
    points = [(dict[str, Any](), first)]
    for name, sign in ((name, sign) for name in start for sign in (-1, 1)):
        if name in unchecked.ranges:
            value = shown = unchecked.ranges[name].at(sign)
            fault = f"the space reaches {name}={shown:g}, which is refused"
        else:
            value = jax.tree.map(lambda x, sign=sign: x + sign * _REACH, start[name])
            shown = f"start {sign * _REACH:+g}"
            fault = f"{name} needs a range, since it is unbounded and its {shown} is refused"
        try:
            points.append(({name: shown}, unchecked.make(**start | {name: value})))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{fault}: {error}") from error
    return points


def space(make: Callable[..., Policy], /, **parameters: Any) -> Space:
    """The policies that `make` gives for continuous parameters, for `tune` to search.

    Args:
        make: It is also called with traced values, so it must not branch on them.
        **parameters: A tuple `(low, high)` or a `log_range` is searched from its middle. A number,
            an array or a pytree of arrays is unbounded, and the search starts there. It moves by
            steps of about 0.1, so scale such weights to about 1.

    Examples:
        >>> import cbwk_jax as cb
        >>> def make(v_scale, beta):
        ...     return cb.policies.aupd(cb.oracles.ridge(beta=beta), v_scale=v_scale)
        >>> tuned = cb.tune(cb.space(make, v_scale=cb.log_range(0.03, 10), beta=(0, 3)))
    """
    ranges, first = {}, {}
    for name, given in parameters.items():
        if _is_pair_of_numbers(given):
            given = _checked_range(name, *given, False)  # type: ignore[call-arg]
        if isinstance(given, Range):
            ranges[name], given = given, 0.0
        is_numbers = isinstance(given, list) and all(map(np.isscalar, given))
        whole = np.asarray(given) if is_numbers else given
        first[name] = jax.tree.map(functools.partial(checks.array, name), whole)
    if not sum(x.size for x in jax.tree.leaves(first)):
        raise ValueError("a space needs a parameter, as in space(make, step=(0, 1))")
    unchecked = Space([], make, first, ranges)
    found = Space(_checked_points(unchecked), make, first, ranges)
    try:
        shapes = jax.eval_shape(found.stacking(), found.start[None])
    except (TypeError, ValueError) as error:
        raise ValueError(
            "make must take traced numbers, so a parameter cannot set a shape or a branch; use a "
            f"grid for such a one. It raised: {str(error).splitlines()[0]}"
        ) from error
    if not jax.tree.leaves(shapes):
        raise ValueError("make's policy holds no numbers, so keep the parameters in its fields")
    return found
