"""Means and paired differences with 95% intervals, as data frames."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, overload

from cbwk_jax.analysis.printing import as_latex
from cbwk_jax.core.checks import choice
from cbwk_jax.core.summaries import as_frame, interval, totals_table, with_parameters
from cbwk_jax.engine.results import Trials, labelled

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


@overload
def summary(results: xr.Dataset | Trials, *, latex: Literal[False] = False) -> pd.DataFrame: ...
@overload
def summary(results: xr.Dataset | Trials, *, latex: Literal[True]) -> str: ...
def summary(results: xr.Dataset | Trials, *, latex: bool = False) -> pd.DataFrame | str:
    """A row per policy and budget: mean totals, with 95% intervals for reward and regret.

    `rounds` is the mean stopping round. `flagged` counts the trials that went non-finite,
    which are left out of every mean. A study also has a row per environment and horizon. The last
    columns are the grids' parameters, and what `tune` chose.

    Args:
        results: From `sweep`, `study`, `load` or `run_trials`.
        latex: Return a `tabular` instead, with names escaped. It needs no package.
    """
    data = labelled(results) if isinstance(results, Trials) else results
    return as_latex(totals_table(data)) if latex else with_parameters(totals_table(data), data)


def compare(results: xr.Dataset, baseline: str, *, of: str = "reward") -> pd.DataFrame:
    """Each policy less the baseline, trial by trial, with the 95% interval of the mean difference.

    Policies meet the same draws, so pairing removes the variation between instances.

    Args:
        results: From `sweep`, `study` or `load`.
        baseline: The name of one of its policies.
        of: `"reward"`, `"regret"` or `"rounds"`.
    """
    choice("baseline", baseline, results.policy.values.tolist())
    choice("of", of, [name for name in ("reward", "regret", "rounds") if name in results])
    values = results[of].astype(float).where(results.finite)
    difference = values.drop_sel(policy=baseline) - values.sel(policy=baseline, drop=True)
    table = as_frame(interval("difference", difference) | {"pairs": difference.count("trial")})
    return with_parameters(table, results)
