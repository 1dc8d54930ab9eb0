"""Write the tables and figures of a stored sweep or study."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cbwk_jax import plots
from cbwk_jax.analysis.growth import growth
from cbwk_jax.analysis.summaries import compare, summary
from cbwk_jax.cli import output
from cbwk_jax.core.intervals import share_met
from cbwk_jax.core.lazy import xr
from cbwk_jax.core.protocols.constraints import USUALLY
from cbwk_jax.plots._across import growth_panels
from cbwk_jax.plots._by_round import with_queues
from cbwk_jax.plots._picking import picked
from cbwk_jax.sweeps.sweep import load

BASELINES = "baselines"
_MOST_ARMS_PRINTED = 8
_EARLY = 0.95  # of the horizon


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="from `cbwk run` or out=")
    output.add_format(parser)


def cautions(results: xr.Dataset) -> Iterator[str]:
    """What a mean reward hides: missed constraints, runs that end early, and untried arms."""
    described = json.loads(results.experiment)
    has_null_arm = described.get("env.spec.null_arm") == "True"
    skips = described.get("env.spec.restricts_arms") == "True" and not has_null_arm
    skips |= results.attrs["stop"] == "skip" or "periods" in results.attrs
    shortfall = (
        "misses rounds: on average it plays" if skips else "runs dry early: on average after"
    )
    horizon, arms = results.attrs["horizon"], results.arm.values[: -1 if has_null_arm else None]
    for policy in results.policy.values.tolist():
        own, dry, untried = results.sel(policy=policy), [], []
        for budget in own.budget.values.tolist():
            cell = own.sel(budget=budget)
            if (rounds := cell.rounds.where(cell.finite).mean().item()) < _EARLY * horizon:
                dry.append(f"{rounds:.0f} of {horizon} rounds at budget {budget}")
            if never := [repr(str(arm)) for arm in arms if cell.pulls.sel(arm=arm) < 0.5]:
                untried.append(f"{', '.join(never[:_MOST_ARMS_PRINTED])} at budget {budget}")
        if (met := share_met(own)) is not None and "met" in own and (met < USUALLY).any():
            yield f"{policy} meets the constraints in as few as {met.min().item():.0%} of trials"
        if dry:
            yield f"{policy} {shortfall} {'; '.join(dry)}"
        if untried:
            yield f"{policy} never tries, in most trials, {'; '.join(untried)}"


def _beside(results: xr.Dataset, baselines: xr.Dataset) -> xr.Dataset:
    """Append the baselines to the results as further policies, if they cover the same trials."""
    if not set(results.trial.values) <= set(baselines.trial.values):
        return results
    both = [results, baselines.sel(trial=results.trial)]
    return xr.concat(both, "policy", "minimal", "minimal", "override", join="exact")


def _tables(results: xr.Dataset) -> dict[str, Any]:
    shares = (results.pulls / results.pulls.sum("arm")).to_series().rename("share")
    tables = {"summary": summary(results), "arm_shares": shares.reset_index()}
    if results.sizes["policy"] > 1:
        baseline = results.policy.values[0].item()
        tables["differences"] = compare(results, baseline).assign(baseline=baseline)
    if _grows(results):
        tables["growth"] = growth(results)
    return tables


def _grows(results: xr.Dataset) -> bool:
    return results.sizes.get("horizon", 0) > 1 and "regret" in results


def _longest(results: xr.Dataset) -> list[xr.Dataset]:
    """A sweep; or each environment of a study, at the longest horizon that it has played."""
    if "env" not in results.dims:
        return [results]
    played = results.curve_reward.notnull().any(["policy", "budget", "round"])
    horizons = {
        env: played.horizon[own].values
        for env, own in zip(played.env.values, played.values, strict=True)
    }
    return [picked(results, env=env, horizon=own[-1]) for env, own in horizons.items() if len(own)]


def _cell_figures(cell: xr.Dataset) -> dict[str, list[Any]]:
    def by_budget(plot: Any, axis: str | None = None) -> list[Any]:
        """A group with a panel for each budget, or such a group for each label on the `axis`."""
        parts = [picked(cell, **{axis: x}) for x in cell[axis].values] if axis else [cell]
        return [output.each(plot, part, "budget") for part in parts]

    regret = by_budget(plots.regret) if "regret" in cell else []
    queues = by_budget(plots.queues, "resource") if len(with_queues(cell)) else []
    violations = by_budget(plots.violation, "constraint") if "met" in cell else []
    return ({"violation": violations} if violations else {}) | {
        "reward": by_budget(plots.reward) + regret,
        "frontier": [output.each(plots.frontier, cell, "resource")],
        "spending": by_budget(plots.spending, "resource"),
        "queues": queues + by_budget(plots.prices, "resource"),
        "stopping": by_budget(plots.stopping),
        "arm_shares": by_budget(plots.arm_shares),
    }


def _figures(results: xr.Dataset) -> dict[str, list[Any]]:
    """Each file's groups of panels. Environments differ in their arms, so they share no file."""
    figures = {"growth": [growth_panels(results)]} if _grows(results) else {}
    for number, cell in enumerate(_longest(results), 1):
        ending = f"-{number}" if results.sizes.get("env", 1) > 1 else ""
        figures |= {name + ending: groups for name, groups in _cell_figures(cell).items()}
    return figures


def write(
    results: xr.Dataset, folder: Path, baselines: xr.Dataset | None, options: argparse.Namespace
) -> None:
    """Print and write the report. The tables come first, since the figures take seconds."""
    is_sweep = "env" not in results.dims
    notes = list(cautions(results)) if is_sweep else []
    results = results if baselines is None else _beside(results, baselines)
    tables = _tables(results)
    output.print_table(tables["summary"])
    knowing = [] if baselines is None else baselines.policy.values.tolist()
    if knowing:
        print(f"{' and '.join(knowing)} are told each arm's true means; the others learn them.")
    if "growth" in tables:
        print("\nSlope of log regret on log T")
        output.print_table(tables["growth"])
    if is_sweep and results.sizes["arm"] <= _MOST_ARMS_PRINTED:
        print("\nShare of paid rounds")
        shares = tables["arm_shares"].set_index(["policy", "budget", "arm"]).share
        print(shares.unstack(sort=False).to_string(float_format="{:.1%}".format))

    for name, table in tables.items():
        output.write_table(table, folder / f"{name}.csv")
    sys.stdout.flush()
    labels = [f"{x} (knows the means)" if x in knowing else x for x in results.policy.values]
    results = results.assign_coords(policy=labels)
    figures = {folder / f"{name}.{options.format}": x for name, x in _figures(results).items()}
    output.write_figures(results, figures, may_fork=options.owns_process)
    print(
        f"\nWrote {len(tables)} tables and {len(figures)} figures in {folder}; intervals are 95%."
    )
    for note in notes:
        print(f"cbwk: warning: {note}", file=sys.stderr)


def main(options: argparse.Namespace) -> None:
    folder = options.folder.expanduser()
    results, fixed = load(folder), folder / BASELINES
    write(results, folder, load(fixed) if any(fixed.glob("*.npz")) else None, options)
