"""Means and paired differences with 95% intervals, as data frames or as a paper's tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np

from cbwk_jax.analysis.printing import as_latex
from cbwk_jax.core.checks import array, choice
from cbwk_jax.core.intervals import (
    as_frame,
    flagged,
    greatest_violation,
    interval,
    objective,
    share_met,
    totals_of,
    totals_table,
    with_parameters,
)
from cbwk_jax.core.lazy import pd, xr
from cbwk_jax.engine.results import Trials, labelled

_MORE_IS_BETTER = ("reward", "rounds")


def _met(results: xr.Dataset) -> dict[str, xr.DataArray]:
    return {} if (met := share_met(results)) is None else {"met": met}


def _quantiles(data: xr.Dataset, given: Any) -> dict[str, xr.DataArray]:
    array("quantiles", given, at_least=0, at_most=1)
    names = ["reward", *["regret"] * ("regret" in data), objective(data)]
    totals = {name: totals_of(data, name) for name in names}
    if "violation" in data:
        totals["violation"] = greatest_violation(data).where(data.finite)
    return {
        f"{name}_q{share:g}": values.quantile(share, "trial")
        for name, values in totals.items()
        for share in np.ravel(given).astype(float)
    }


@overload
def summary(
    results: xr.Dataset | Trials, *, latex: Literal[False] = False, quantiles: Any = ()
) -> pd.DataFrame: ...
@overload
def summary(results: xr.Dataset | Trials, *, latex: Literal[True], of: Any = None) -> str: ...
def summary(
    results: xr.Dataset | Trials,
    *,
    latex: bool = False,
    of: str | None = None,
    quantiles: Sequence[float] = (),
) -> pd.DataFrame | str:
    """A row per policy and budget: mean totals, with 95% intervals for reward and regret.

    `rounds` is the mean stopping round. `flagged` counts the trials that went non-finite,
    which are left out of every mean. Constraints add the mean `violation`, and the share of trials
    that `met` them all. A study also has a row per environment and horizon. The last columns are
    the grids' parameters, and what `tune` chose.

    Args:
        results: From `sweep`, `study`, `load` or `run_trials`.
        latex: Return a `tabular` of policies by budgets instead, which needs no package. The best
            is bold, among the policies that meet any constraints in 95% of the trials.
        of: What that table shows, as in `compare`.
        quantiles: Shares from 0 to 1. Each adds that quantile over trials, as in `reward_q0.9`, of
            the reward, the regret, a resource that was minimized and each trial's greatest
            violation.
    """
    data = labelled(results) if isinstance(results, Trials) else results
    if not latex:
        if of is not None:
            raise ValueError(f"of={of!r} is for latex=True; the data frame has every column")
        return with_parameters(totals_table(data, _quantiles(data, quantiles)), data)
    if np.size(quantiles):
        raise ValueError("quantiles are columns of the data frame; call its to_latex() for a table")
    of = of or objective(data)
    columns = interval(of, totals_of(data, of)) | {"flagged": flagged(data).sum("trial")}
    return as_latex(as_frame(columns | _met(data)), of, of in _MORE_IS_BETTER)


@overload
def compare(
    results: xr.Dataset, baseline: str, *, of: Any = None, latex: Literal[False] = False
) -> pd.DataFrame: ...
@overload
def compare(results: xr.Dataset, baseline: str, *, of: Any = None, latex: Literal[True]) -> str: ...
def compare(
    results: xr.Dataset, baseline: str, *, of: str | None = None, latex: bool = False
) -> pd.DataFrame | str:
    """Each policy minus the baseline, trial by trial, with the mean difference's 95% interval.

    Policies see the same draws, so pairing removes the variation between instances.

    Args:
        results: From `sweep`, `study` or `load`.
        baseline: The name of one of its policies.
        of: `"reward"`, `"regret"`, `"rounds"`, or `"spent"` for a resource that was minimized. By
            default it is the run's objective.
        latex: As in `summary`. That table has the baseline's row too.
    """
    choice("baseline", baseline, results.policy.values.tolist())
    values = totals_of(results, of := of or objective(results))
    difference = values - values.sel(policy=baseline, drop=True)
    columns = interval("difference", difference) | {"pairs": difference.count("trial")}
    table = as_frame(columns | _met(results))
    if latex:
        return as_latex(table, "difference", of in _MORE_IS_BETTER)
    return with_parameters(table[table.policy != baseline].reset_index(drop=True), results)
