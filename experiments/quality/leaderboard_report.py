"""The leaderboard's ratios and its figure."""

from __future__ import annotations

import re
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import gmean

from experiments.quality.leaderboard_rivals import PRACTICAL, PUBLISHED
from experiments.recording import (
    FIGURES,
    listed,
    record,
)

FLOOR = 0.1  # percent of Tν
CELL = ["seed", "noise", "contexts", "instance", "budget"]


def fields(cell: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The sets of entries that `auto` is held against. A tuned rival may keep its defaults."""
    published, at_defaults = cell.policy.isin(PUBLISHED), cell.kind == "default"
    return {
        "`paced`": cell[cell.policy == "paced"],
        "Published": cell[published & at_defaults],
        "Published, tuned": cell[published],
        "Practical": cell[cell.policy.isin(PRACTICAL) & at_defaults],
        "Any, tuned": cell[cell.kind != "reference"],
        "Fixed, knowing the means": cell[cell.policy.isin(["best arm", "best mix"])],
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
        "Published": ("best published, at its defaults", "^"),
        "Any, tuned": ("best rival, tuned for the cell", "o"),
        "Fixed, knowing the means": ("best arm or mix, knowing the means", "x"),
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


def ratios(cells: pd.DataFrame) -> pd.DataFrame:
    """Geometric means over all generated cells, and over each kind of them."""
    groups = {"**all**": cells, "all but the non-linear": cells[cells.contexts != "non-linear"]}
    for noise, rows in cells.groupby("noise", sort=False):
        groups[f"**{noise} noise**"] = rows
        for contexts, own in rows.groupby("contexts", sort=False):
            groups[f"{noise}, {contexts.replace('none', 'no')} contexts"] = own
    return pd.DataFrame(
        {name: rows.groupby("field", sort=False).ratio.agg(gmean) for name, rows in groups.items()}
    ).T


def applied(cells: pd.DataFrame) -> dict[str, dict[str, str]]:
    """Regret at each budget, in bold where it is significantly below `auto`'s."""

    def shown(regret: float, is_ahead: bool = False) -> str:
        text = listed(regret, "{:.2f}" if abs(regret) < 1 else "{:.1f}")
        return f"**{text}**" if is_ahead else text

    table: dict[str, dict[str, str]] = {}
    for (instance, field), rows in cells.groupby(["instance", "field"], sort=False):
        row = table.setdefault(instance, {"`auto`": ", ".join(map(shown, rows.auto))})
        row[field] = ", ".join(map(shown, rows.regret, rows.lost))
    return table


def is_on_open_edge(entry: pd.Series) -> bool:
    """Whether tuning chose the end of a range that could have been made longer."""
    names = set(re.findall(r"\w+", entry.on_edge)) - {"prior"}
    return any(not re.search(rf"\b{name}=0(\.0)?(,|$)", entry.choice) for name in names)


def regrets(table: pd.DataFrame) -> pd.DataFrame:
    """Each policy's geometric-mean regret, from its best entry in each cell."""
    table = table.assign(regret=table.regret.clip(FLOOR), is_tuned=table.kind == "tuned")
    least = table.groupby(["policy", "is_tuned", *CELL]).regret.min().reset_index()
    means = least.pivot_table("regret", "policy", "is_tuned", gmean).sort_values(False)
    means.columns = "At its defaults", "Tuned for each cell"
    tuned = table[table.is_tuned].fillna({"on_edge": ""})
    edges = tuned.apply(is_on_open_edge, axis=1).groupby(tuned.policy).mean()
    means["Cells tuned to a grid's edge"] = edges.map("{:.0%}".format)
    return means.rename(lambda x: f"the {x}, knowing the means" if "best" in x else f"`{x}`")


def report(table: pd.DataFrame) -> None:
    cells = standings(table)
    is_applied, made = cells.noise == "applied", table[table.noise != "applied"]
    record("leaderboard/ratios", "Cells", ratios(cells[~is_applied]))
    record("leaderboard/regrets", "Regret, % of Tν", regrets(made), "{:.1f}")
    record("leaderboard/applied", "Regret, % of Tν", applied(cells[is_applied]))
    draw(cells, FIGURES / "leaderboard.png")
