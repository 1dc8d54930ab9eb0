"""How regret grows with the horizon."""

from __future__ import annotations

import warnings
from typing import Literal, overload

import numpy as np

from cbwk_jax.analysis.printing import as_latex
from cbwk_jax.core.checks import choice
from cbwk_jax.core.intervals import (
    as_frame,
    greatest_violation,
    interval,
    share_met,
    with_parameters,
)
from cbwk_jax.core.lazy import pd, xr

_NEEDS = {"regret": "regret=True", "violation": "constraints="}


def growing(results: xr.Dataset, of: str) -> xr.DataArray:
    """A study's `"regret"` in each trial, or its greatest `"violation"`."""
    if results.sizes.get("horizon", 0) < 2:
        raise ValueError("growth needs the results of a study with two horizons or more")
    if choice("of", of, [*_NEEDS]) not in results:
        raise ValueError(f"results hold no {of}; make the study with {_NEEDS[of]}")
    return results.regret if of == "regret" else greatest_violation(results)


def _slopes(name: str, results: xr.Dataset, values: xr.DataArray) -> dict[str, xr.DataArray]:
    """slope = Σ w ln R̄, with least-squares weights w. Its interval is by the delta method.

    A trial contributes Σ w R/R̄. Horizons share their draws, so summing within a trial keeps their
    correlation.
    """
    regret = values.astype(float).where(results.finite.all("horizon"))
    mean, centred = regret.mean("trial"), np.log(results.horizon) - np.log(results.horizon).mean()
    weights, mean = centred / (centred**2).sum(), mean.where(mean > 0)
    each = (weights * (np.log(mean) + regret / mean - 1)).sum("horizon", skipna=False)
    return interval(name, each)


@overload
def growth(results: xr.Dataset, *, latex: Literal[False] = False) -> pd.DataFrame: ...
@overload
def growth(results: xr.Dataset, *, latex: Literal[True]) -> str: ...
def growth(results: xr.Dataset, *, latex: bool = False) -> pd.DataFrame | str:
    """The least-squares slope of log mean regret on log T, with its 95% interval.

    Regret of order √T has slope 0.5. The interval covers sampling error, and does not say that
    regret is a power of T. Where some mean regret is not positive the slope is NaN, with a warning.

    Args:
        results: From `study` or `load`. Select horizons with `results.sel(horizon=[...])`.
        latex: As in `summary`, with the least slope as the best.

    Returns:
        A row per environment, policy and budget. A trial counts if it is finite at every horizon.
        Constraints add `violation_slope`, for each trial's greatest violation, which is NaN if a
        horizon has none; and `met`, the least share of trials that met them at any horizon.
    """
    columns = _slopes("slope", results, growing(results, "regret"))
    if "violation" in results:
        columns |= _slopes("violation_slope", results, growing(results, "violation"))
    if (met := share_met(results)) is not None:
        columns["met"] = met.min("horizon")
    table = as_frame(columns | {"trials": results.finite.all("horizon").sum("trial")})
    if n_undefined := int(table.slope.isna().sum()):
        warnings.warn(
            f"{n_undefined} of {len(table)} slopes are NaN: at some horizon their mean regret is "
            "missing or not positive",
            stacklevel=2,
        )
    return as_latex(table, "slope", False) if latex else with_parameters(table, results)
