"""Means with 95% intervals, for `summary` and for printing `Trials`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


def budget_labels(amounts: np.ndarray) -> Any:
    """The budget itself where each is equal across resources, and else text like '100/250'."""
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


def flagged(results: xr.Dataset) -> xr.DataArray:
    """The runs that went non-finite. Those that an unfinished study has yet to play did not."""
    return ~results.finite & results.get("played", True)


def as_frame(columns: dict[str, xr.DataArray]) -> pd.DataFrame:
    import xarray as xr

    bare = {name: column.reset_coords(drop=True) for name, column in columns.items()}
    return xr.Dataset(bare).to_dataframe().reset_index()


def parameter_names(results: xr.Dataset) -> list[str]:
    """The coordinates that grids and `tune` added."""
    along_policy = (str(name) for name, x in results.coords.items() if "policy" in x.dims)
    return [name for name in along_policy if name not in ("policy", "family")]


def with_parameters(table: pd.DataFrame, results: xr.Dataset) -> pd.DataFrame:
    """Each row's `family` and parameters, where there are any and they are the same all through."""
    names = parameter_names(results)
    for name in ["family", *names] if names and "family" in results.coords else []:
        values = results[name]
        if set(keys := list(values.dims)) <= set(table.columns):
            column = f"parameter {name}" if name in table else name
            table = table.merge(as_frame({column: values}), "left", on=keys)
    return table


def totals_table(data: xr.Dataset) -> pd.DataFrame:
    columns = interval("reward", data.reward)
    if "regret" in data:
        columns |= interval("regret", data.regret)
    columns["rounds"] = data.rounds.where(data.finite).mean("trial")
    for name in data.resource.values:
        column = "spent" if data.sizes["resource"] == 1 else f"spent {name}"
        columns[column] = data.spent.sel(resource=name, drop=True).astype(float).mean("trial")
    return as_frame(
        columns | {"trials": data.finite.sum("trial"), "flagged": flagged(data).sum("trial")}
    )
