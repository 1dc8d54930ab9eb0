"""Every policy on every cell, at its defaults and tuned for that cell on other seeds.

Each part is kept as a CSV in `--out`, and the ratios and the figure cover all that are there.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from leaderboard_cells import HORIZON, Instance, applied_instances, linear_instances
from leaderboard_rivals import GRIDS, maker, settings_of
from matplotlib.figure import Figure
from scipy.stats import gmean
from tqdm import tqdm

import cbwk_jax as cb
from cbwk_jax._summaries import half_width
from cbwk_jax.cli import output

FLOOR = 0.1  # percent of Tν
# Each part's shared oracle, as (beta, reg).
PARTS = {
    "linear": (0.3, 0.1),
    "reg-1": (0.3, 1),
    "beta-1": (1, 0.1),
    "no-null-arm": (0.3, 0.1),
    "applied": (0.3, 0.1),
}


def play(instance: Instance, policies: dict[str, Any], n: int, seed: int) -> xr.Dataset:
    return cb.sweep(
        instance.env, policies, HORIZON, instance.budgets, n, seed, regret=False, progress=False
    )


def by_index(make: Any, settings: list[dict[str, float]]) -> Any:
    return cb.grid(lambda i: make(**settings[i]), i=range(len(settings)))


def entries(
    instance: Instance, beta: float, reg: float, options: argparse.Namespace
) -> Iterator[tuple[str, str, list[str], np.ndarray]]:
    """Policy, kind of entry, its settings at each budget, and its rewards `[budget, trial]`."""
    make = partial(maker, beta=beta, reg=reg, instance=instance)
    unit, n_budgets = instance.also_in_unit_ranges, len(instance.budgets)

    def rewards(policy: Any, n: int = options.trials, seed: int = options.seed) -> np.ndarray:
        return play(instance, {"one": policy}, n, seed).reward.values

    for name in ("paced", "greedy", "uniform"):
        yield name, "default", [""] * n_budgets, rewards(make(name, unit=False)())[0]
    for name in ("paced", "mirror_descent"):
        policy = getattr(cb.policies, name)(cb.oracles.exact())
        yield (
            name,
            "exact",
            [""] * n_budgets,
            rewards(cb.policies.in_unit_ranges(policy) if unit else policy)[0],
        )
    for name in GRIDS:
        yield name, "default", [""] * n_budgets, rewards(make(name, unit=False)())[0]
        if unit:
            yield (
                name,
                "default",
                ["in unit ranges"] * n_budgets,
                rewards(make(name, unit=True)())[0],
            )
        settings, rival = settings_of(name), make(name, unit=unit)
        tuning = rewards(by_index(rival, settings), options.tuning_trials, options.seed + 1)
        best = [settings[i] for i in np.nanargmax(tuning.mean(axis=2), axis=0)]
        labels = [" ".join(f"{key}={value:g}" for key, value in each.items()) for each in best]
        yield name, "tuned", labels, rewards(by_index(rival, best)).diagonal().T


def score(instance: Instance, beta: float, reg: float, options: argparse.Namespace) -> pd.DataFrame:
    """Regret as a percentage of Tν, and each entry's excess over `paced` on the same draws."""
    names, kinds, labels, rewards = zip(*entries(instance, beta, reg, options), strict=True)
    fluid = np.asarray(
        cb.fluid_value(instance.env, HORIZON, instance.budgets, options.trials, options.seed)
    )
    regret = 100 * (fluid - np.stack(rewards)) / fluid.mean(axis=1, keepdims=True)
    index = pd.MultiIndex.from_product(
        [range(len(names)), instance.budgets], names=["entry", "budget"]
    )
    table = (
        pd.DataFrame(index=index)
        .reset_index()
        .assign(
            instance=instance.name,
            policy=np.repeat(names, len(instance.budgets)),
            kind=np.repeat(kinds, len(instance.budgets)),
            settings=np.ravel(labels),
        )
    )
    for name, values in {"regret": regret, "excess": regret - regret[0]}.items():
        table[name] = values.mean(axis=2).ravel()
        table[f"{name}_95"] = half_width(values.std(axis=2, ddof=1), options.trials).ravel()
    return table.drop(columns="entry")


def standings(table: pd.DataFrame) -> pd.DataFrame:
    """Per cell: `paced`, and the best rival at its defaults and tuned (or left at them)."""
    rows = []
    for (instance, budget), cell in table.groupby(["instance", "budget"], sort=False):
        paced, rivals = cell.iloc[0], cell[(cell.policy != "paced") & (cell.kind != "exact")]
        row = {
            "instance": instance,
            "budget": budget,
            "paced": paced.regret,
            "paced_95": paced.regret_95,
        }
        for kind, entrants in {
            "default": rivals[rivals.kind == "default"],
            "tuned": rivals,
        }.items():
            best = entrants.loc[entrants.regret.idxmin()]
            row |= {
                f"best_{kind}": best.policy,
                kind: best.regret,
                f"{kind}_95": best.excess_95,
                f"over_{kind}": max(paced.regret, FLOOR) / max(best.regret, FLOOR),
            }
        rows.append(row)
    return pd.DataFrame(rows)


def draw(table: pd.DataFrame, path: Path) -> None:
    cells = standings(table)
    figure = Figure((8.5, 0.27 * len(cells) + 1.4), layout="constrained")
    ax, y = figure.subplots(), np.arange(len(cells))
    ax.plot(cells.paced.clip(FLOOR), y, "D", color="C3", ms=5, label="paced", zorder=3)
    for kind, label, shift in (
        ("default", "best rival at its defaults", -0.15),
        ("tuned", "best rival tuned for the cell", 0.15),
    ):
        ax.errorbar(
            cells[kind].clip(FLOOR), y + shift, xerr=cells[f"{kind}_95"], fmt="o", ms=4, label=label
        )
    ax.set_yticks(
        y,
        [f"{i}, B={b:.4g}" for i, b in zip(cells.instance, cells.budget, strict=True)],
        fontsize="small",
    )
    ax.set(
        xscale="log",
        ylim=(len(cells) - 0.5, -0.5),
        xlabel="regret, % of Tν; bars: 95% intervals of the paired difference from paced",
    )
    ax.xaxis.set_major_formatter("{x:g}")
    ax.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)


def report(folder: Path) -> None:
    tables = {
        part: pd.read_csv(folder / f"{part}.csv")
        for part in PARTS
        if (folder / f"{part}.csv").exists()
    }
    for part, table in tables.items():
        cells = standings(table)
        behind = {
            k: (cells.paced - cells[k] > cells[f"{k}_95"]).sum() for k in ("default", "tuned")
        }
        print(
            f"\n{part}: paced has {gmean(cells.over_default):.2f} of the best default's regret and "
            f"{gmean(cells.over_tuned):.2f} of the best tuned one's "
            f"(worst cell {cells.over_tuned.max():.2f}); "
            f"significantly behind them in {behind['default']} and {behind['tuned']} "
            f"of {len(cells)} cells\n" + cells.to_string(index=False, float_format="{:.3g}".format)
        )
    if shown := [tables[part] for part in ("linear", "applied") if part in tables]:
        draw(pd.concat(shown, ignore_index=True), folder / "leaderboard.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/leaderboard"))
    parser.add_argument(
        "--parts",
        nargs="*",
        choices=PARTS,
        default=list(PARTS),
        help="those already in --out are kept",
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=1000,
        help="of instances and trials; paced was developed on 1 and 2",
    )
    parser.add_argument("--trials", type=int, default=128)
    parser.add_argument("--tuning-trials", type=int, default=24)
    parser.add_argument(
        "--mslr", type=Path, help="an MSLR file; without it, that instance is left out"
    )
    parser.add_argument("--routing", type=Path, help="llm-routing.csv; likewise")
    options = parser.parse_args()
    cb.use_all_cores()
    applied = applied_instances(options.seed, options.mslr, options.routing)
    options.out.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        if (path := options.out / f"{part}.csv").exists():
            print(f"Keeping {path}; delete it to play that part again.")
            continue
        instances = (
            applied if part == "applied" else linear_instances(options.seed, part != "no-null-arm")
        )
        tables = [score(instance, *PARTS[part], options) for instance in tqdm(instances, part)]
        output.write_table(pd.concat(tables).assign(seed=options.seed, trials=options.trials), path)
    report(options.out)


if __name__ == "__main__":
    main()
