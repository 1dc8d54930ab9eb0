"""Write the tables and figures of a stored sweep."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cbwk_jax import plots
from cbwk_jax.analysis.summaries import compare, summary
from cbwk_jax.cli import output
from cbwk_jax.sweeps.sweep import load

if TYPE_CHECKING:
    import xarray as xr

BASELINES = "baselines"
_MOST_ARMS_PRINTED = 8
_EARLY = 0.95  # of the horizon


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="from `cbwk run` or sweep(out=)")


def cautions(results: xr.Dataset) -> Iterator[str]:
    """What a mean reward hides: a run that ends early, and an arm that had no chance."""
    horizon, arms = results.attrs["horizon"], [a for a in results.arm.values if a != "(null)"]
    for policy in results.policy.values.tolist():
        own, dry, untried = results.sel(policy=policy), [], []
        for budget in own.budget.values.tolist():
            cell = own.sel(budget=budget)
            if (rounds := cell.rounds.where(cell.finite).mean().item()) < _EARLY * horizon:
                dry.append(f"{rounds:.0f} of {horizon} rounds at budget {budget}")
            if never := [repr(str(arm)) for arm in arms if cell.pulls.sel(arm=arm) < 0.5]:
                untried.append(f"{', '.join(never[:_MOST_ARMS_PRINTED])} at budget {budget}")
        if dry:
            yield f"{policy} runs dry early: on average after {'; '.join(dry)}"
        if untried:
            yield f"{policy} never tries, in most trials, {'; '.join(untried)}"


def _beside(results: xr.Dataset, baselines: xr.Dataset) -> xr.Dataset:
    """One set of results, if the baselines cover the same trials."""
    import xarray as xr

    if not set(results.trial.values) <= set(baselines.trial.values):
        return results
    both = [results, baselines.sel(trial=results.trial)]
    return xr.concat(both, "policy", "minimal", "minimal", "override", join="exact")


def write(results: xr.Dataset, folder: Path, baselines: xr.Dataset | None = None) -> None:
    notes = list(cautions(results))
    results = results if baselines is None else _beside(results, baselines)
    shares = (results.pulls / results.pulls.sum("arm")).to_series().rename("share")
    tables = {"summary": summary(results), "arm_shares": shares.reset_index()}
    output.print_table(tables["summary"])
    if results.sizes["policy"] > 1:
        baseline = results.policy.values[0].item()
        tables["differences"] = compare(results, baseline).assign(baseline=baseline)
    if results.sizes["arm"] <= _MOST_ARMS_PRINTED:
        print("\nShare of paid rounds")
        print(shares.unstack(sort=False).to_string(float_format="{:.1%}".format))

    def by_resource(plot: Any) -> list[Any]:
        return [partial(plot, resource=name) for name in results.resource.values.tolist()]

    figures = {
        "reward": [plots.reward, *([plots.regret] if "regret" in results else [])],
        "spending": by_resource(plots.spending),
        "queues": by_resource(plots.queues),
        "stopping": [plots.stopping],
        "arm_shares": [plots.arm_shares],
    }
    for name, table in tables.items():
        output.write_table(table, folder / f"{name}.csv")
    for name, rows in figures.items():
        output.write_panels(results, rows, folder / f"{name}.png")
    print(
        f"\nWrote {len(tables)} tables and {len(figures)} figures in {folder}; intervals are 95%."
    )
    for note in notes:
        print(f"cbwk: warning: {note}", file=sys.stderr)


def main(options: argparse.Namespace) -> None:
    results, fixed = load(options.folder), options.folder / BASELINES
    write(results, options.folder, load(fixed) if any(fixed.glob("*.npz")) else None)
