"""Plots of a sweep's results at one budget, each on your own axes or on new ones.

Bands and bars are 95% intervals of the mean. Every function returns the axes.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from cbwk_jax._summaries import half_width

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes

__all__ = ["arm_shares", "queues", "regret", "reward", "spending", "stopping"]


def _pick(results: xr.Dataset, axis: str, label: Any) -> xr.Dataset:
    if axis not in results.dims:
        return results
    options = results[axis].values.tolist()
    if label is None and len(options) == 1:
        return results.isel({axis: 0})
    if label not in options:
        raise ValueError(f"{axis} must be one of {options}, got {label!r}")
    return results.isel({axis: options.index(label)})


def _open(results: xr.Dataset, budget: Any, ax: Axes | None) -> tuple[xr.Dataset, Axes]:
    data = _pick(results, "budget", budget)
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    label = data.budget.item()
    ax.set_title(f"B = {label}" if isinstance(label, str) else f"B = {label:g}")
    return (data if "policy" in data.dims else data.expand_dims("policy")), ax


def _legend(ax: Axes, handles: list[Any], names: Iterable[str], **options: Any) -> None:
    """Names stay text: none is read as mathematics, or hidden for its leading underscore."""
    legend = ax.legend(handles, ["x"] * len(handles), frameon=False, fontsize="small", **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=str(name), parse_math=False, usetex=False)


def _curves(data: xr.Dataset, name: str, label: str, ax: Axes) -> list[Any]:
    rounds, lines = data["round"].values, []
    for i in range(data.sizes["policy"]):
        one = data.isel(policy=i)
        mean = one[name].values
        half = half_width(one[f"{name}_std"].values, int(one.finite.sum()))
        lines += ax.plot(rounds, mean)
        ax.fill_between(
            rounds, mean - half, mean + half, color=lines[-1].get_color(), alpha=0.2, lw=0
        )
    ax.set_xlabel("round")
    ax.set_ylabel(label, parse_math=False, usetex=False)
    _legend(ax, lines, data.policy.values)
    return lines


def reward(results: xr.Dataset, *, budget: Any = None, ax: Axes | None = None) -> Axes:
    """Cumulative reward against the round. `budget` may be left out where there is one."""
    data, ax = _open(results, budget, ax)
    _curves(data, "curve_reward", "cumulative reward", ax)
    return ax


def regret(results: xr.Dataset, *, budget: Any = None, ax: Axes | None = None) -> Axes:
    """t·ν less the cumulative reward. It dips below 0 while a policy spends ahead of the pace."""
    if "curve_regret" not in results:
        raise ValueError("results hold no regret; sweep with regret=True")
    data, ax = _open(results, budget, ax)
    _curves(data, "curve_regret", "cumulative regret", ax)
    return ax


def spending(
    results: xr.Dataset, *, budget: Any = None, resource: str | None = None, ax: Axes | None = None
) -> Axes:
    """Cumulative spending of one resource, against the even pace."""
    data, ax = _open(_pick(results, "resource", resource), budget, ax)
    lines = _curves(data, "curve_spent", f"spent: {data.resource.item()}", ax)
    lines += ax.plot([0, data["round"].values[-1]], [0, data.amount.item()], "k--", lw=1)
    _legend(ax, lines, [*data.policy.values, "even pace"])
    return ax


def queues(
    results: xr.Dataset, *, budget: Any = None, resource: str | None = None, ax: Axes | None = None
) -> Axes:
    """One resource's virtual queue, or its price for a policy that has no queue."""
    data, ax = _open(_pick(results, "resource", resource), budget, ax)
    _curves(data, "curve_queue", f"queue or price: {data.resource.item()}", ax)
    return ax


def stopping(results: xr.Dataset, *, budget: Any = None, ax: Axes | None = None) -> Axes:
    """The share of trials that were paid for at least this many rounds."""
    data, ax = _open(results, budget, ax)
    rounds, lines = np.unique(np.linspace(0, data["round"].values[-1], 1001).round()), []
    for paid, finite in zip(data.rounds.values, data.finite.values, strict=True):
        stopped = np.searchsorted(np.sort(paid[finite]), rounds) / (finite.sum() or np.nan)
        lines += ax.step(rounds, 1 - stopped)
    ax.set(xlabel="round", ylabel="share of trials still running", ylim=(-0.03, 1.03))
    _legend(ax, lines, data.policy.values)
    return ax


def arm_shares(results: xr.Dataset, *, budget: Any = None, ax: Axes | None = None) -> Axes:
    """How each policy splits its paid rounds among the arms."""
    from matplotlib import colormaps

    data, ax = _open(results, budget, ax)
    shares = (data.pulls / data.pulls.sum("arm")).values.T
    n = len(shares)
    colours = colormaps["tab10"](range(n)) if n <= 10 else colormaps["turbo"](np.linspace(0, 1, n))
    places = np.arange(data.sizes["policy"])
    bars = [
        ax.barh(places, share, left=end - share, color=colour)
        for share, end, colour in zip(shares, shares.cumsum(axis=0), colours, strict=True)
    ]
    ax.set_yticks(places, data.policy.values, parse_math=False, usetex=False)
    ax.set(xlabel="share of paid rounds", xlim=(0, 1), ylim=(len(places) - 0.5, -0.5))
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2), "ncols": 2 if n <= 10 else 5}
    _legend(ax, bars, data.arm.values, **below)
    return ax
