"""The leaderboard's ratios and its figure."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
from leaderboard_rivals import PRACTICAL, PUBLISHED
from matplotlib.figure import Figure
from scipy.stats import gmean

FLOOR = 0.1  # percent of Tν
CELL = ["seed", "noise", "contexts", "instance", "budget"]


def fields(cell: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The sets of entries that `auto` is held against. A tuned rival may keep its defaults."""
    published, at_defaults = cell.policy.isin(PUBLISHED), cell.kind == "default"
    return {
        "paced": cell[cell.policy == "paced"],
        "published": cell[published & at_defaults],
        "published, tuned": cell[published],
        "practical": cell[cell.policy.isin(PRACTICAL) & at_defaults],
        "any, tuned": cell[cell.kind != "reference"],
        "fixed, knowing the means": cell[cell.policy.isin(["best arm", "best mix"])],
    }


def standings(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each cell and field: its best entry, and `auto`'s regret over that one's."""
    rows = []
    for key, cell in table.groupby(CELL, sort=False):
        auto = cell.regret[cell.policy == "auto"].item()
        for field, entrants in fields(cell).items():
            best = entrants.iloc[entrants.regret.argmin()]
            ratio = max(auto, FLOOR) / max(best.regret, FLOOR)
            lost = best.excess_high < 0
            rows.append((*key, field, best.policy, auto, best.regret, ratio, lost))
    return pd.DataFrame(rows, columns=[*CELL, "field", "best", "auto", "regret", "ratio", "lost"])


def draw(cells: pd.DataFrame, path: Path) -> None:
    figure = Figure((11, 0.3 * cells.instance.nunique() + 1.5), layout="constrained")
    cells = cells.assign(size=cells.groupby(["seed", "instance"]).budget.rank(method="dense"))
    axes = figure.subplots(1, 3, sharey=True, sharex=True)
    marks = {
        "published": ("best published, at its defaults", "^"),
        "any, tuned": ("best rival, tuned for the cell", "o"),
        "fixed, knowing the means": ("best arm or mix, knowing the means", "x"),
    }
    for ax, (_, panel), title in zip(
        axes, cells.groupby("size"), ("√T", "T^¾", "0.3 T"), strict=True
    ):
        for field, (name, marker) in marks.items():
            rows = panel[panel.field == field]
            ax.plot(rows.regret.clip(FLOOR), rows.instance, marker, ms=6, label=name)
        ax.plot(rows.auto.clip(FLOOR), rows.instance, "D", color="black", ms=4, label="auto")
        ax.set(xscale="log", xlabel="regret, % of Tν", title=f"B = {title}")
        ax.xaxis.set_major_formatter("{x:g}")
        ax.grid(alpha=0.25)
    axes[0].invert_yaxis()
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    figure.savefig(path, dpi=100)


def report(table: pd.DataFrame, folder: Path) -> None:
    cells = standings(table)
    both = cells[cells.noise.isin(["Gaussian", "Bernoulli"])].assign(noise="both")
    for title, rows, by in [
        ("by noise", pd.concat([cells, both]), "noise"),
        ("by contexts", cells, ["noise", "contexts"]),
    ]:
        ratios = rows.pivot_table("ratio", by, "field", gmean, sort=False).round(2)
        print(f"\nauto's regret over the best of each field, {title}\n{ratios.to_string()}")
    lost = cells.pivot_table("lost", "noise", "field", "sum", sort=False)
    print(f"\nCells in which auto is significantly behind\n{lost.to_string()}")

    made = table[table.noise != "applied"].assign(regret=lambda t: np.maximum(t.regret, FLOOR))
    least = made.groupby(["policy", "kind", *CELL], sort=False).regret.min().reset_index()
    means = least.pivot_table("regret", "policy", "kind", gmean, sort=False).round(1)
    print(f"\nRegret on the generated cells, % of Tν\n{means.to_string()}")
    shown = cells[(cells.noise == "applied") | (cells.lost & (cells.ratio > 1.2))]
    print(f"\nApplied cells, and clear losses\n{shown.drop(columns=CELL[:3]).round(2).to_string()}")
    draw(cells, folder / "leaderboard.png")
