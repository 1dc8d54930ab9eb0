"""Tables of results: means over trials with 95% intervals, for `summary` and printed `Trials`."""

from __future__ import annotations

from typing import Any

import numpy as np

from cbwk_jax.core.checks import choice
from cbwk_jax.core.lazy import pd, xr

OF_MARKETS = "revenue", "liquid_welfare"


def budget_labels(amounts: np.ndarray) -> Any:
    """One number for each budget if all resources have the same, and else text like '100/250'."""
    if (amounts == amounts[:, :1]).all():
        return amounts[:, 0]
    return ["/".join(f"{amount:.12g}" for amount in row) for row in amounts]


def half_width(std: Any, n: Any) -> Any:
    """Half of Student's 95% interval for a mean; NaN for fewer than two trials."""
    from scipy.special import stdtrit  # `scipy.stats` takes a second to import

    return stdtrit(n - 1, 0.975) * std / np.sqrt(np.maximum(n, 1))


def interval(name: str, values: xr.DataArray) -> dict[str, xr.DataArray]:
    values = values.astype(float)
    n, mean = values.count("trial"), values.mean("trial")
    std = (((values - mean) ** 2).sum("trial") / (n - 1).where(n > 1)) ** 0.5
    half = half_width(std, n)
    return {name: mean, f"{name}_low": mean - half, f"{name}_high": mean + half}


def with_violations(results: xr.Dataset, violation: np.ndarray, labels: dict[str, Any]) -> Any:
    """Add each trial's `violation`, and the share of trials that `met` each constraint."""
    results = results.assign_coords(constraint=labels["constraints"])
    results["violation"] = (*results.reward.dims, "constraint"), violation
    results["met"] = (results.violation == 0).where(results.finite).mean("trial")
    return results.assign_attrs({"minimize": labels["minimize"]} if labels["minimize"] else {})


def _any(flags: xr.DataArray, axis: str) -> xr.DataArray:
    """`flags.any(axis)`. The axis is missing if the caller has selected one label on it."""
    return flags.any(axis) if axis in flags.dims else flags


def greatest_violation(results: xr.Dataset) -> xr.DataArray:
    """Each trial's greatest violation of any constraint."""
    values = results.violation.astype(float)
    return values.max("constraint") if "constraint" in values.dims else values


def share_met(results: xr.Dataset) -> xr.DataArray | None:
    """The share of trials that met all constraints; None without any.

    Under `stop="never"` the budgets count as constraints too, since nothing else enforces them.
    """
    missed: Any = _any(results.violation > 0, "constraint") if "violation" in results else None
    if results.attrs.get("stop") == "never" and "amount" in results.coords:
        over = _any(results.spent > results.amount.astype(results.spent.dtype), "resource")
        missed = over if missed is None else missed | over
    return None if missed is None else (~missed).where(results.finite).mean("trial")


def objective(results: xr.Dataset) -> str:
    """`"reward"`, or `"spent"` if a resource was minimized."""
    return "spent" if "minimize" in results.attrs else "reward"


def totals_of(results: xr.Dataset, of: str) -> xr.DataArray:
    """Each trial's total, or NaN if it is flagged. `"spent"` means the minimized resource."""
    known = [name for name in ("reward", "regret", "rounds") if name in results]
    values = results[choice("of", of, known + ["spent"] * ("minimize" in results.attrs))]
    if "resource" in values.dims:
        values = values.sel(resource=results.attrs["minimize"], drop=True)
    return values.astype(float).where(results.finite)


def flagged(results: xr.Dataset) -> xr.DataArray:
    """The runs that met a NaN or an infinity, without those that a study has yet to play."""
    return ~results.finite & results.get("played", True)


def as_frame(columns: dict[str, xr.DataArray]) -> pd.DataFrame:

    bare = {name: column.reset_coords(drop=True) for name, column in columns.items()}
    return xr.Dataset(bare).to_dataframe().reset_index()


def parameter_names(results: xr.Dataset) -> list[str]:
    """The coordinates that grids and `tune` added."""
    along_policy = (str(name) for name, x in results.coords.items() if "policy" in x.dims)
    return [name for name in along_policy if name not in ("policy", "family")]


def with_parameters(table: pd.DataFrame, results: xr.Dataset) -> pd.DataFrame:
    """Add columns for `family` and each parameter, unless it varies within a row of the table."""
    names = parameter_names(results)
    for name in ["family", *names] if names and "family" in results.coords else []:
        values = results[name]
        if set(keys := list(values.dims)) <= set(table.columns):
            column = f"parameter {name}" if name in table else name
            table = table.merge(as_frame({column: values}), "left", on=keys)
    return table


def totals_table(data: xr.Dataset, more: dict[str, xr.DataArray] | None = None) -> pd.DataFrame:
    columns = interval("reward", data.reward)
    if "regret" in data:
        columns |= interval("regret", data.regret)
    columns["rounds"] = data.rounds.where(data.finite).mean("trial")
    for name in data.resource.values:
        column = "spent" if data.sizes["resource"] == 1 else f"spent {name}"
        spent = interval(column, data.spent.sel(resource=name, drop=True))
        columns |= spent if name == data.attrs.get("minimize") else {column: spent[column]}
    if (met := share_met(data)) is not None:
        columns["met"] = met
    if "violation" in data:
        violation = data.violation.astype(float).mean("trial")
        if "constraint" not in violation.dims or violation.sizes["constraint"] == 1:
            columns["violation"] = violation.squeeze({"constraint"} & {*violation.dims}, drop=True)
        for name in () if "violation" in columns else data.constraint.values:
            columns[f"violation of {name}"] = violation.sel(constraint=name, drop=True)
            columns[f"met {name}"] = data.met.sel(constraint=name, drop=True)
    for name in (x for x in OF_MARKETS if x in data and data[x].dims == data.reward.dims):
        columns[name] = data[name].astype(float).mean("trial")
    columns |= more or {}
    counts = {"trials": data.finite.sum("trial"), "flagged": flagged(data).sum("trial")}
    return as_frame(columns | counts)
