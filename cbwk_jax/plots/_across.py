"""Plots of totals, across horizons, budgets or a grid."""

from __future__ import annotations

import itertools
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cbwk_jax.analysis.growth import growing
from cbwk_jax.core.checks import choice
from cbwk_jax.core.intervals import interval, objective, parameter_names, totals_of
from cbwk_jax.core.lazy import xr
from cbwk_jax.plots._figures import AS_TEXT, legend, opened, panels, style, wrapped
from cbwk_jax.plots._picking import misses, picked, policy_names, title

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMED_ARMS = 12
_MOST_WRITTEN = 12  # cells along a heat map's side that have room for their values
_WIDE = 20  # the ratio of an axis's ends from which it is logarithmic


def _means(values: xr.DataArray, along: str) -> list[np.ndarray]:
    """The mean and its bounds, each `[policy, along]`."""
    return [x.transpose("policy", along).values for x in interval("", values).values()]


def _growth_panel(data: xr.Dataset, of: str, ax: Axes | None) -> Axes:
    ax, horizons, lines = opened(ax, title(data)), data.horizon.values, []
    means, lows, highs = _means(growing(data, of), "horizon")
    means = np.where(means > 0, means, np.nan)
    for i, (mean, low, high) in enumerate(zip(means, lows, highs, strict=True)):
        lines += ax.plot(horizons, mean, **style(i))
        low = np.maximum(low, mean / 10)  # a logarithmic axis cannot show 0
        ax.fill_between(horizons, low, high, color=style(i)["color"], alpha=0.2, lw=0)
    start = np.nanmin([*(means / (horizons / horizons[0]) ** 0.5).flat, np.inf]) / 1.5
    if start == np.inf:
        ax.set(xlim=horizons[[0, -1]], ylim=(0.1, 10))
        ax.text(0.5, 0.5, f"no {of} is above 0", ha="center", transform=ax.transAxes)
    lines += ax.plot(horizons, start * (horizons / horizons[0]) ** 0.5, color="0.6", lw=0.8)
    ax.set(xscale="log", yscale="log", xlabel="horizon T", ylabel=of)
    ax.set_xticks([], minor=True)
    shown = horizons[:: -(-len(horizons) // 5)]
    ax.set_xticks(shown, [f"{horizon:,}" for horizon in shown])
    legend(ax, lines, [*policy_names(data), "slope ½"])
    return ax


def growth_panels(results: xr.Dataset, of: str = "regret", **labels: Any) -> list[Any]:
    """A drawing function for each environment and budget, or for those that `labels` name."""
    growing(results, of)
    data = picked(results, **{axis: x for axis, x in labels.items() if x is not None})
    axes = [axis for axis in ("env", "budget") if axis in data.dims]
    places = itertools.product(*(range(data.sizes[axis]) for axis in axes))
    cells = (data.isel(dict(zip(axes, at, strict=True))) for at in places)
    return [partial(_growth_panel, cell, of) for cell in cells]


def growth(
    results: xr.Dataset,
    *,
    of: str = "regret",
    budget: str | None = None,
    env: str | None = None,
    ax: Axes | None = None,
) -> Any:
    """A study's mean regret against the horizon, on logarithmic axes. Means ≤ 0 are left out.

    Args:
        of: `"regret"`, or `"violation"` for each trial's greatest violation of a constraint.

    Returns:
        The axes, or an array with a panel for each environment and budget that was left open.
    """
    draws = growth_panels(results, of, env=env, budget=budget)
    if len(draws) == 1:
        return draws[0](ax)
    if ax is not None:
        raise ValueError(f"the results fill {len(draws)} panels; with ax, name an env and a budget")
    from matplotlib import pyplot

    return panels(pyplot.figure(), [draws])


def _fixed_arms(data: xr.Dataset, ax: Axes) -> tuple[list[Any], list[str]]:
    """Mark what each arm would spend and earn if played in every round, whatever the budget."""
    horizon = data["round"].values[-1]
    spent, earned = horizon * data.arm_cost.values, horizon * data.arm_reward.values
    real = np.flatnonzero((spent != 0) | (earned != 0))
    if len(real) > _MOST_NAMED_ARMS:
        return ax.plot(spent[real], earned[real], "k+"), ["always one arm"]
    marks = [
        ax.plot(spent[a], earned[a], "k", ls="", marker=f"${chr(65 + i)}$", ms=8, mew=0.2, zorder=3)
        for i, a in enumerate(real)
    ]
    return [mark for (mark,) in marks], [f"always {name}" for name in data.arm.values[real]]


def _keeps_to_one_arm(own: xr.Dataset) -> bool:
    """Such a policy is drawn in steps, since a line between two arms would show a mix of them."""
    return own.policy.item().startswith("best_arm") or bool(((own.pulls > 0).sum("arm") <= 1).all())


def frontier(
    results: xr.Dataset,
    *,
    resource: str | None = None,
    env: str | None = None,
    horizon: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Mean reward against what was spent of one resource, with a point for each budget.

    Where the results hold them, it adds the fluid value at each budget, and each arm played in
    every round. Both need `regret=True`, and the arms need means that all trials share. A policy
    that keeps to one arm is drawn in steps.
    """
    data = picked(results, env=env, horizon=horizon, resource=resource)
    data = data.sortby("amount") if "budget" in data.dims else data.expand_dims("budget")
    ax, lines, names = opened(ax, title(data)), [], policy_names(data)
    spent, (means, lows, highs) = _means(data.spent, "budget")[0], _means(data.reward, "budget")
    for i, (x, mean, low, high) in enumerate(zip(spent, means, lows, highs, strict=True)):
        drawstyle = "steps-post" if _keeps_to_one_arm(data.isel(policy=i)) else "default"
        lines += ax.plot(x, mean, drawstyle=drawstyle, **style(i))
        ax.vlines(x, low, high, style(i)["color"], lw=0.8)
    for best in ("fluid_value", "hindsight_value") if objective(data) == "reward" else ():
        if best in data and np.isfinite(data.amount).any():
            values = data[best].mean("trial")
            if "policy" in values.dims:  # where a world reacts, each policy has its own
                if not (values == values.isel(policy=0)).all():
                    continue
                values = values.isel(policy=0)
            lines += ax.plot(data.amount, values, "k_-", lw=0.8, ms=9)
            names.append(best.replace("_", " "))
    if "arm_reward" in data:
        marks, arms = _fixed_arms(data, ax)
        lines, names = lines + marks, names + arms
    if 0 < _WIDE * ax.dataLim.x0 < ax.dataLim.x1:
        ax.set_xscale("log")
    ax.set_xlabel(wrapped(f"spent: {data.resource.item()}"), **AS_TEXT)
    ax.set_ylabel("reward")
    legend(ax, lines, names)
    return ax


def _grids(data: xr.Dataset) -> dict[str, list[str]]:
    """The families that vary two parameters or more, and those parameters."""
    found = {}
    for family in dict.fromkeys(data.family.values.tolist()):
        own = data.isel(policy=data.family.values == family)
        found[family] = [key for key in parameter_names(own) if own[key].to_series().nunique() > 1]
    return {family: keys for family, keys in found.items() if len(keys) > 1}


def heat_map(
    results: xr.Dataset,
    *,
    x: str | None = None,
    y: str | None = None,
    family: str | None = None,
    of: str | None = None,
    budget: Any = None,
    env: str | None = None,
    horizon: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A grid's mean regret over two of its parameters. The best is boxed, and lighter is better.

    Each cell shows the best over the grid's other parameters, if it has any. A cell stays
    blank if all its points miss the constraints.

    Args:
        x: A parameter; by default the first.
        y: Another; by default the next.
        family: The grid's name, where there are several.
        of: `"regret"`, `"reward"`, or `"spent"` for a resource that was minimized. By default it is
            regret if the results hold it, and else the objective.
    """
    from matplotlib.patches import Rectangle

    data = picked(results, env=env, horizon=horizon, budget=budget)
    if not (grids := _grids(data)):
        raise ValueError("a heat map needs a grid with several values of two parameters")
    family = choice(
        "family", next(iter(grids)) if family is None and len(grids) == 1 else family, [*grids]
    )
    keys, known = grids[family], [x for x in ("regret", objective(data), "reward") if x in data]
    x = choice("x", x or next(key for key in keys if key != y), keys)
    keys = [key for key in keys if key != x]
    y, of = choice("y", y or keys[0], keys), choice("of", of or known[0], known)

    own, sign = data.isel(policy=data.family.values == family), -1 if of == "reward" else 1
    losses = (sign * totals_of(own, of).mean("trial")).to_series().mask(misses(own))
    table = sign * losses.groupby([own[y].values, own[x].values]).min().unstack()
    ax = opened(ax, f"{family}, {title(data)}")
    image = ax.imshow(table, "viridis_r" if sign > 0 else "viridis", aspect="auto", origin="lower")
    others = [key for key in keys if key != y]
    label = wrapped(of + (f", at the best {' and '.join(others)}" if others else ""))
    ax.figure.colorbar(image, ax=ax).set_label(label, **AS_TEXT)
    for side, key, values in [(ax.xaxis, x, table.columns), (ax.yaxis, y, table.index)]:
        texts = [f"{v:.3g}" if isinstance(v, float) else wrapped(v, 12) for v in values]
        side.set_ticks(range(len(values)), texts, fontsize="small", **AS_TEXT)
        side.set_label_text(wrapped(key), **AS_TEXT)
    for (row, column), value in np.ndenumerate(table) if max(table.shape) <= _MOST_WRITTEN else ():
        colour = "white" if np.mean(image.to_rgba(value)[:2]) < 0.4 else "black"
        text = f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"
        ax.text(column, row, text, color=colour, ha="center", va="center", fontsize="x-small")
    if table.notna().values.any():
        row, column = np.unravel_index(np.nanargmin(sign * table.values), table.shape)
        ax.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, lw=2, clip_on=False))
    return ax
