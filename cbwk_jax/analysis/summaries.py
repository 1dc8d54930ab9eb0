"""Means and paired differences with 95% intervals, as data frames."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cbwk_jax._checks import choice
from cbwk_jax._summaries import as_frame, interval, totals_table
from cbwk_jax.engine.results import Trials, labelled

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


def summary(results: xr.Dataset | Trials) -> pd.DataFrame:
    """A row per policy and budget: mean totals, with 95% intervals for reward and regret.

    `rounds` is the mean stopping round. `flagged` counts the trials that went non-finite,
    which are left out of every mean.
    """
    return totals_table(labelled(results) if isinstance(results, Trials) else results)


def compare(results: xr.Dataset, baseline: str, *, of: str = "reward") -> pd.DataFrame:
    """Each policy less the baseline, trial by trial, with the 95% interval of the mean difference.

    Policies meet the same draws, so pairing removes the variation between instances.

    Args:
        results: From `sweep` or `load`.
        baseline: The name of one of its policies.
        of: `"reward"`, `"regret"` or `"rounds"`.
    """
    choice("baseline", baseline, results.policy.values.tolist())
    choice("of", of, [name for name in ("reward", "regret", "rounds") if name in results])
    values = results[of].astype(float).where(results.finite)
    difference = values.drop_sel(policy=baseline) - values.sel(policy=baseline, drop=True)
    return as_frame(interval("difference", difference) | {"pairs": difference.count("trial")})
