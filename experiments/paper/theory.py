"""The AUPD paper's theory under test: a table and a figure for each claim.

AUPD plays at v_scale 1 under equation 8, on linear instances with 10 arms, 8 features and
2 resources. Exponents are least-squares slopes on log-log axes, with bootstrap intervals.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

import cbwk_jax as cb
from cbwk_jax.cli import output
from cbwk_jax.core.intervals import half_width
from experiments.recording import (
    FIGURES,
    listed,
    record,
)

K = 2
DETAILS = Path("results/theory")  # every study's whole table, and its figure
REGIMES = ("B = T^1/2", "B = T^3/4", "B = 0.3 T")
# A panel, a line's name, its x values, and its values as [x, trial].
Line = tuple[str, str, np.ndarray, np.ndarray]

ORACLES = {"ridge": cb.oracles.ridge(units="raw", prior=0), "exact": cb.oracles.exact()}


def regimes(horizon: int) -> list[float]:
    return [horizon**0.5, horizon**0.75, 0.3 * horizon]


def linear() -> cb.types.Environment:
    return cb.envs.linear(n_resources=K, n_contexts=200, null_arm=True)


def play(env: Any, horizon: int, budgets: Any, n: int, policies: Any = None) -> Any:
    policies = policies or {name: cb.policies.aupd(oracle) for name, oracle in ORACLES.items()}
    return cb.sweep(env, policies, horizon, budgets, n, stop="paper", progress=False)


def over_horizons(horizons: np.ndarray, n: int) -> dict[str, list[Line]]:
    """Theorem 1, equation 9 with lemma 3, and lemmas 4 and 5."""
    env, lines = linear(), {"regret": [], "split": [], "queues": []}
    budgets = np.array([regimes(t) for t in horizons])
    fluid = np.stack([cb.fluid_value(env, t, b, n) for t, b in zip(horizons, budgets, strict=True)])
    for oracle in ("ridge", "exact"):
        policy = cb.policies.aupd(ORACLES[oracle])
        runs = [
            cb.run_trials(env, policy, t, b, n, stop="paper")
            for t, b in zip(horizons, budgets, strict=True)
        ]
        for i, regime in enumerate(REGIMES):
            regret = fluid[:, i] - np.stack([run.reward[i] for run in runs])
            lost = horizons[:, None] - np.stack([run.rounds[i] for run in runs])
            after = fluid[:, i] / horizons[:, None] * lost
            queue = np.stack([run.curve.queue[i].sum(axis=2) for run in runs])
            peak = np.stack([q[:, q.mean(axis=0).argmax()] for q in queue])
            lines["regret"].append((regime, oracle, horizons, regret))
            lines["split"] += [
                (regime, f"{oracle}, before stopping", horizons, regret - after),
                (regime, f"{oracle}, after stopping", horizons, after),
            ]
            lines["queues"] += [
                (f"queue, {regime}", oracle, horizons, peak),
                (f"rounds lost, {regime}", oracle, horizons, lost),
            ]
    # The bounds' orders with δ = 1, and with their constants and logarithms set to 1.
    t = horizons[:, None]
    for i, regime in enumerate(REGIMES):
        b, nu = budgets[:, i, None] / t, fluid[:, i].mean(axis=1, keepdims=True) / t
        v = b * t**0.5
        lines["regret"].append((regime, "order of theorem 1", horizons, (1 + nu / b) * t**0.5))
        lines["split"].append(
            (regime, "order of lemma 3", horizons, t**0.5 + K * t * (b + b**2) / v)
        )
        lines["queues"] += [
            (f"queue, {regime}", "order of lemma 4", horizons, K**0.5 * v / b),
            (
                f"rounds lost, {regime}",
                "order of lemma 5",
                horizons,
                K**0.5 * v / b**2 + t**0.5 / b,
            ),
        ]
    return lines


def slater(horizons: np.ndarray, n: int) -> Iterator[Line]:
    """Without a null arm, the budget falls to the least that can be spent.

    There a benchmark that may stop earns more than the theorem's ν*, so both are shown.
    """
    random = np.random.RandomState(0)
    features = random.dirichlet([0.3] * 8, (200, 10))
    means = features @ random.uniform(size=(8, 1 + K))
    env = cb.envs.table(
        features, means[..., 0], means[..., 1:], noise=0.1, reward_range=(0, 1), cost_range=(0, 1)
    )
    least = 1 - cb.slater_margin(env, 1, [1]).item()
    rates = least / (1 - np.array([0.3, 0.1, 0.03, 0.01, 0.003, 0.001]))
    margins = np.asarray(cb.slater_margin(env, 1, rates))[:, 0]
    runs = [play(env, t, rates * t, n).reward for t in horizons]
    for benchmark, allow_stop in {"ν*": False, "ν, which may stop": True}.items():
        fluid = horizons[:, None, None] * cb.fluid_value(env, 1, rates, allow_stop=allow_stop)
        for oracle in ("ridge", "exact"):
            regret = np.asarray(fluid) - np.stack([run.sel(policy=oracle) for run in runs])
            name = f"{oracle}, against {benchmark}"
            yield f"by δ, at T = {horizons[-1]}", name, margins, regret[-1]
            yield f"by T, at δ = {margins[-1]:.3f}", name, horizons, regret[:, -1]


def oracle_errors(horizon: int, n: int) -> Iterator[Line]:
    """Assumption 2: the bounds' summed distance from the truth, on the arms played."""
    radius = cb.oracles.self_normalised(noise=0.1, norm=8**0.5, delta=horizon**-2.0)
    oracles = {
        "ridge": ORACLES["ridge"],
        "self-normalised": cb.oracles.ridge(radius=radius),
        "neural": cb.oracles.neural(units="raw", prior=0),
    }
    t = horizon // 2 ** np.arange(6)[::-1]
    for name, oracle in oracles.items():
        policy = cb.policies.aupd(oracle)
        trace = cb.run_trials(
            linear(), policy, horizon, [0.3 * horizon], n, stop="never", trace=True
        ).trace
        errors = {
            "Σ|r̂ − r|": trace.reward_estimate - trace.reward_mean,
            "Σ|č − c|": (trace.cost_estimate - trace.cost_mean)[..., 0],
        }
        for panel, error in errors.items():
            yield panel, name, t, np.abs(np.asarray(error[0], float)).cumsum(axis=1)[:, t - 1].T


def effect_of_v(horizon: int, n: int) -> Iterator[Line]:
    """Regret is U-shaped in V, so each side of v_scale 1 gets its own exponent."""
    scales = np.array([0.03, 0.1, 0.3, 1, 3, 10, 30])
    for name in ("ridge", "exact"):
        oracle = ORACLES[name]
        grid = cb.grid(lambda v, oracle=oracle: cb.policies.aupd(oracle, v_scale=v), v=scales)
        regret = play(linear(), horizon, regimes(horizon), n, {name: grid}).regret.values
        for side, kept in {"small V": scales <= 1, "large V": scales >= 1}.items():
            for i, regime in enumerate(REGIMES):
                yield regime, f"{name}, {side}", scales[kept], regret[kept, i]


def exponent(x: np.ndarray, values: np.ndarray) -> tuple[float, float, float]:
    """The slope and its interval. A mean that is not positive has no logarithm, and gives NaN."""

    def slope(trials: np.ndarray) -> float:
        means = values[:, trials].mean(axis=1)
        return np.polyfit(np.log(x), np.log(means), 1)[0] if means.min() > 0 else np.nan

    everyone = np.arange(values.shape[1])
    if len(everyone) == 1 or np.isnan(slope(everyone)):
        return slope(everyone), np.nan, np.nan
    resampled = stats.bootstrap((everyone,), slope, n_resamples=500, method="percentile", rng=0)
    return slope(everyone), *resampled.confidence_interval


def tabulate(lines: list[Line]) -> pd.DataFrame:
    parts = []
    for panel, name, x, values in lines:
        mean, n = values.mean(axis=1), values.shape[1]
        half = half_width(values.std(axis=1, ddof=1), n) if n > 1 else np.nan
        fit = dict(
            zip(("exponent", "exponent_low", "exponent_high"), exponent(x, values), strict=True)
        )
        parts.append(
            pd.DataFrame(
                {
                    "panel": panel,
                    "line": name,
                    "x": x,
                    "mean": mean,
                    "low": mean - half,
                    "high": mean + half,
                }
                | fit
            )
        )
    return pd.concat(parts)


def draw(table: pd.DataFrame, title: str, x_label: str, path: Path) -> None:
    panels = sorted(table.groupby("panel", sort=False), key=lambda p: p[0].startswith("rounds"))
    columns = min(len(panels), 3)
    figure = Figure((4.3 * columns, 4.1 * len(panels) / columns + 0.3), layout="constrained")
    for (panel, rows), ax in zip(
        panels, figure.subplots(len(panels) // columns, columns).flat, strict=True
    ):
        for name, line in rows.groupby("line", sort=False):
            slope = line.exponent.iloc[0]
            label = name if np.isnan(slope) else f"{name} ({slope:.2f})"
            if name.startswith("order"):
                ax.plot(line.x, line["mean"], "k--", lw=1, label=label)
            else:
                ax.errorbar(line.x, line["mean"], line.high - line["mean"], marker=".", label=label)
        ax.set(
            title=panel,
            xlabel=x_label,
            xscale="log",
            yscale="log" if rows["mean"].min() > 0 else "symlog",
        )
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), fontsize="small", frameon=False)
    figure.suptitle(f"{title}; 95% intervals, fitted exponents in brackets", fontsize="medium")
    figure.savefig(path, dpi=110)


def exponents(tables: dict[str, pd.DataFrame]) -> dict[str, dict[str, str]]:
    """The claims' exponents at the three budgets, for the bound and for each oracle."""

    def row(study: str, bound: str, panel: str = "", line: str = "") -> dict[str, str]:
        found = tables[study].groupby(["line", "panel"]).exponent.first()
        lines = {"The bound": f"order of {bound}"} if bound else {}
        lines |= {f"With `{oracle}`": oracle + line for oracle in ORACLES}
        return {
            column: listed([found[name, panel + x] for x in REGIMES], "{:.2f}").replace("nan", "∗")
            for column, name in lines.items()
        }

    return {
        "Theorem 1: regret": row("regret", "theorem 1"),
        "Lemma 3: regret before stopping": row("split", "lemma 3", line=", before stopping"),
        "Equation 9: regret after stopping": row("split", "", line=", after stopping"),
        "Lemma 4: the largest queue": row("queues", "lemma 4", "queue, "),
        "Lemma 5: rounds lost to the stop": row("queues", "lemma 5", "rounds lost, "),
    }


def findings(tables: dict[str, pd.DataFrame], horizon: int) -> dict[str, dict[str, str]]:
    """What is not an exponent at each budget."""
    last = {name: table.groupby(["line", "panel"]).last() for name, table in tables.items()}
    lost = [last["queues"]["mean"]["ridge", f"rounds lost, {x}"] / horizon for x in REGIMES]
    before = tables["split"].groupby("line")["mean"].max()
    found = {
        f"Rounds lost with `ridge` at T = {horizon:,}, at each budget": listed(lost, "{:.1%}"),
        "Greatest mean regret before stopping, with `ridge` and `exact`": listed(
            [before[f"{oracle}, before stopping"] for oracle in ORACLES]
        ),
    }
    for (name, _), x in last["oracle_error"].query("panel == 'Σ|r̂ − r|'").iterrows():
        found[f"Summed error of the {name} bound on reward"] = (
            f"{x['mean']:,.0f} by round {x.x:,.0f}, with exponent {x.exponent:.2f}"
        )
    for oracle in ORACLES:
        rows = tables["v"][tables["v"].line.str.startswith(oracle)].sort_values("mean")
        best = rows.groupby("panel").x.first()[list(REGIMES)]
        found[f"Best `v_scale` with `{oracle}`, at each budget"] = listed(best, "{:g}")
    for (name, panel), x in last["slater"].iterrows():
        if panel.startswith("by T"):
            growth = "" if np.isnan(x.exponent) else f", with exponent {x.exponent:.2f}"
            label = f"Regret at δ = 0.001 with {name}"
            found[label] = listed(x["mean"], "{:,.0f}") + f" at the longest horizon{growth}"
    return {name: {"Measured": text} for name, text in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=128)
    parser.add_argument(
        "--horizons", type=int, nargs="+", default=[1000, 3000, 10_000, 30_000, 100_000]
    )
    options = parser.parse_args()
    if options.trials < 2 or len(set(options.horizons)) < 2 or min(options.horizons) < 32:
        parser.error("needs --trials of 2 or more, and two or more --horizons of 32 or more")
    horizons, n = np.unique(options.horizons), options.trials
    middle, grown = horizons[len(horizons) // 2], over_horizons(horizons, n)
    studies = {
        "regret": ("Regret", "T", grown["regret"]),
        "split": ("Regret before and after stopping", "T", grown["split"]),
        "queues": ("Largest mean ΣQ, and T − τ", "T", grown["queues"]),
        "slater": ("Regret as the Slater margin vanishes", "δ or T", slater(horizons, n)),
        "oracle_error": ("The oracle's summed error", "round", oracle_errors(middle, n)),
        "v": (f"Regret at T = {middle}", "v_scale", effect_of_v(middle, n)),
    }
    DETAILS.mkdir(parents=True, exist_ok=True)
    tables = {}
    for name, (title, x_label, lines) in studies.items():
        tables[name] = tabulate(list(lines))
        output.write_table(tables[name], DETAILS / f"{name}.csv")
        draw(tables[name], title, x_label, DETAILS / f"{name}.png")
    draw(tables["regret"], "Regret", "T", FIGURES / "regret.png")
    record("paper/exponents", "Exponent of", exponents(tables))
    record("paper/findings", "Quantity", findings(tables, horizons[-1]))


if __name__ == "__main__":
    main()
