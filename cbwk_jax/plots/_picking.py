"""The part of the results that one panel shows, and its title."""

from __future__ import annotations

from typing import Any

import numpy as np

from cbwk_jax.core.intervals import share_met
from cbwk_jax.core.lazy import xr
from cbwk_jax.core.protocols.constraints import USUALLY

_ROUNDING = 0.02


def _nearest_budget(results: xr.Dataset, amounts: Any) -> int | None:
    """The index of the budget that these amounts approximate, if any."""
    if isinstance(amounts, str) or amounts is None or "horizon" in results.amount.dims:
        return None
    known = results.amount.values.reshape(results.sizes["budget"], -1)
    if np.size(amounts) not in (1, known.shape[1]):
        return None
    with np.errstate(all="ignore"):  # a budget may be 0 or infinite
        errors = np.where(np.ravel(amounts) == known, 0, np.abs(np.ravel(amounts) / known - 1))
    errors = errors.max(axis=1)
    return int(errors.argmin()) if errors.min() <= _ROUNDING else None


def pick(results: xr.Dataset, axis: str, label: Any) -> xr.Dataset:
    options = results[axis].values.tolist()
    place = 0 if label is None and len(options) == 1 else None
    if np.ndim(label) == 0 and label in options:
        place = options.index(label)
    elif place is None and axis == "budget":
        place = _nearest_budget(results, label)
    if place is None:
        raise ValueError(f"{axis} must be one of {options}, got {label!r}")
    return results.isel({axis: place})


def _own_axes(results: xr.Dataset) -> xr.Dataset:
    """Drop the labels with which a study pads a cell to match the other cells."""
    telling = {"round": "curve_reward", "arm": "pulls", "resource": "amount", "constraint": "met"}
    for axis, name in telling.items():
        if axis in results.dims and name in results and "horizon" in results.coords:
            others = [dim for dim in results[name].dims if dim != axis]
            is_known = results[name].notnull().any(others).values
            results = results.isel({axis: is_known}) if is_known.any() else results
    return results


def picked(results: xr.Dataset, **labels: Any) -> xr.Dataset:
    """Select one label on each named axis. The result always has an axis of policies."""
    for axis in ("env", "horizon", "budget", "resource", "constraint"):
        results = _own_axes(results)
        if axis in labels and axis in results.dims:
            marks = {"marks": _marks(results)} if axis == "budget" else {}
            results = pick(results, axis, labels[axis]).assign_attrs(marks)
    return results if "policy" in results.dims else results.expand_dims("policy")


def misses(data: xr.Dataset) -> np.ndarray:
    """For each policy, whether it meets the constraints too seldom anywhere in these results."""
    if (met := share_met(data)) is None:
        return np.zeros(data.sizes["policy"], bool)
    return (met < USUALLY).any([dim for dim in met.dims if dim != "policy"]).values


def _marks(data: xr.Dataset) -> dict[str, str]:
    """A legend suffix for each policy that misses its constraints, which names the budgets.

    The suffix is the same in every panel, so that panels for different budgets can share a legend.
    """
    if "policy" not in data.dims or not (is_marked := misses(data)).any():
        return {}
    fault = "misses constraints" if "violation" in data else "overspends"
    budgets = data.budget.values if "budget" in data.dims else []
    by_budget = np.array([misses(data.isel(budget=i)) for i in range(len(budgets))])
    marks = {}
    for i in np.flatnonzero(is_marked):
        own = [_spelled(x) for x, row in zip(budgets, by_budget, strict=True) if row[i]]
        where = f" at B = {', '.join(own)}" * (len(own) < len(budgets))
        marks[data.policy.values[i]] = f" ({fault}{where})"
    return marks


def policy_names(data: xr.Dataset) -> list[str]:
    """Names for a legend. They mark missed constraints, which would otherwise look like a lead."""
    marks = data.attrs.get("marks") or _marks(data)
    return [f"{name}{marks.get(name, '')}" for name in data.policy.values]


def _spelled(label: Any) -> str:
    return f"{label:g}" if isinstance(label, float) else str(label)


def title(data: xr.Dataset) -> str:
    labels = {
        sign: data[axis].item()
        for axis, sign in {"env": "", "horizon": "T = ", "budget": "B = "}.items()
        if axis in data.coords and not data[axis].ndim
    }
    return ", ".join(f"{sign}{_spelled(x)}" for sign, x in labels.items())
