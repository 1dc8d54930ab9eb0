"""Plots of what happens during a run, at one budget."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from cbwk_jax.core.checks import choice
from cbwk_jax.core.intervals import half_width
from cbwk_jax.core.lazy import xr
from cbwk_jax.migrations.sweeps import price_units
from cbwk_jax.plots._figures import AS_TEXT, legend, opened, style, wrapped
from cbwk_jax.plots._picking import picked, policy_names, title

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_HATCHES = ("", "///", "...", "xxx", "\\\\\\", "ooo", "---")


def curves(
    data: xr.Dataset,
    name: str,
    label: str,
    ax: Axes | None,
    policies: Iterable[int] | None = None,
    pace: float | None = None,
) -> Axes:
    """The mean of `name` for each of these policies, and a line from 0 to `pace`."""
    ax, rounds, lines, names = opened(ax, title(data)), data["round"].values, [], []
    labels = policy_names(data)
    for i in range(data.sizes["policy"]) if policies is None else policies:
        one = data.isel(policy=i)
        mean = one[name].values
        half = half_width(one[f"{name}_std"].values, int(one.finite.sum()))
        lines += ax.plot(rounds, mean, **style(i, spaced=True))
        names.append(labels[i])
        ax.fill_between(rounds, mean - half, mean + half, color=style(i)["color"], alpha=0.2, lw=0)
    if pace is not None and pace < np.inf:
        lines += ax.plot([0, rounds[-1]], [0, pace], "k--", lw=1)
        names.append("even pace")
    ax.set_xlabel("round")
    ax.set_ylabel(wrapped(label), **AS_TEXT)
    legend(ax, lines, names)
    return ax


def reward(
    results: xr.Dataset,
    *,
    budget: Any = None,
    env: str | None = None,
    horizon: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Cumulative reward against the round."""
    data = picked(results, env=env, horizon=horizon, budget=budget)
    return curves(data, "curve_reward", "cumulative reward", ax)


def _share_used(data: xr.Dataset) -> xr.DataArray:
    """u = max(t/T, spent/B): how much of the time, or of the most spent budget, is gone."""
    spent = (data.curve_spent / data.amount.where(data.amount > 0)).fillna(0)
    spent = spent.max("resource") if "resource" in spent.dims else spent
    return spent.clip(data["round"] / data["round"][-1], 1)


def regret(
    results: xr.Dataset,
    *,
    by: str = "use",
    budget: Any = None,
    env: str | None = None,
    horizon: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Regret against the round. At the horizon both kinds of curve are the run's regret.

    Args:
        by: `"round"` draws `results.curve_regret`: what the benchmark has earned by each round,
            less the reward. There a policy that spends ahead seems to lead. `"use"` draws u·Tν less
            the reward, where u is the larger of t/T and the share of a budget spent, since no
            policy can expect more than u·Tν by then. That bound does not hold with constraints,
            against hindsight or in a world that changes, and those are always drawn by round.
    """
    if "curve_regret" not in results:
        raise ValueError("results hold no regret; sweep with regret=True")
    data = picked(results, env=env, horizon=horizon, budget=budget)
    if choice("by", by, ["use", "round"]) == "round":
        return curves(data, "curve_regret", "cumulative regret", ax)
    if data.get("changing") == 1 or "violation" in data:
        return curves(data, "curve_regret", "regret against the benchmark's path", ax)
    value = data.fluid_value.where(data.finite).mean("trial")
    ahead = _share_used(data) - data["round"] / data["round"][-1]
    data = data.assign(curve_regret=data.curve_regret + ahead * value)
    return curves(data, "curve_regret", "regret on time and budget used", ax)


def spending(
    results: xr.Dataset,
    *,
    budget: Any = None,
    resource: str | None = None,
    env: str | None = None,
    horizon: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Cumulative spending of one resource, against the even pace."""
    data = picked(results, env=env, horizon=horizon, budget=budget, resource=resource)
    return curves(
        data, "curve_spent", f"spent: {data.resource.item()}", ax, pace=data.amount.item()
    )


def violation(
    results: xr.Dataset,
    *,
    budget: Any = None,
    constraint: str | None = None,
    env: str | None = None,
    horizon: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One constraint's mean violation, as it would be if the run ended in each round."""
    if "curve_violation" not in results:
        raise ValueError("results hold no violation; sweep with constraints=")
    data = picked(results, env=env, horizon=horizon, budget=budget, constraint=constraint)
    return curves(data, "curve_violation", f"violation: {data.constraint.item()}", ax)


def with_queues(data: xr.Dataset) -> np.ndarray:
    """The indices of the policies that keep a queue.

    The others report their prices as a queue, either as they are or in `in_unit_ranges`' units.
    """
    queue, units = data.curve_queue, [1.0, *price_units(data)]
    differs = [abs(queue - unit * data.curve_prices) > 1e-4 * abs(queue) for unit in units]
    is_own = functools.reduce(operator.and_, differs)
    return np.flatnonzero(is_own.any([dim for dim in queue.dims if dim != "policy"]))


def queues(
    results: xr.Dataset,
    *,
    budget: Any = None,
    resource: str | None = None,
    env: str | None = None,
    horizon: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One resource's virtual queue for each policy that keeps one, or `prices` if none does."""
    data = picked(results, env=env, horizon=horizon, budget=budget, resource=resource)
    if not len(own := with_queues(data)):
        return prices(data, ax=ax)
    return curves(data, "curve_queue", f"queue: {data.resource.item()}", ax, own)


def prices(
    results: xr.Dataset,
    *,
    budget: Any = None,
    resource: str | None = None,
    env: str | None = None,
    horizon: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One resource's price, in reward per unit. For a policy with a queue, the price is Q/V."""
    data = picked(results, env=env, horizon=horizon, budget=budget, resource=resource)
    return curves(data, "curve_prices", f"price: {data.resource.item()}", ax)


def stopping(
    results: xr.Dataset,
    *,
    budget: Any = None,
    env: str | None = None,
    horizon: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The share of trials that were paid for at least this many rounds."""
    data = picked(results, env=env, horizon=horizon, budget=budget)
    ax = opened(ax, title(data))
    rounds, lines = np.unique(np.linspace(0, data["round"].values[-1], 1001).round()), []
    for i, (paid, finite) in enumerate(zip(data.rounds.values, data.finite.values, strict=True)):
        stopped = np.searchsorted(np.sort(paid[finite]), rounds) / (finite.sum() or np.nan)
        lines += ax.step(rounds, 1 - stopped, **style(i, spaced=True))
    ax.set(xlabel="round", ylabel="share of trials still running", ylim=(-0.03, 1.03))
    legend(ax, lines, data.policy.values)
    return ax


def arm_shares(
    results: xr.Dataset,
    *,
    budget: Any = None,
    env: str | None = None,
    horizon: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """How each policy splits its paid rounds among the arms."""
    from matplotlib import colormaps

    data = picked(results, env=env, horizon=horizon, budget=budget)
    ax, shares = opened(ax, title(data)), (data.pulls / data.pulls.sum("arm")).values.T
    n, places = len(shares), np.arange(data.sizes["policy"])
    colours = colormaps["tab10"](range(n)) if n <= 10 else colormaps["turbo"](np.linspace(0, 1, n))
    bars = [
        ax.barh(
            places,
            share,
            left=end - share,
            color=colours[i],
            edgecolor="white",
            lw=0.5,
            hatch=_HATCHES[i % len(_HATCHES)],
        )
        for i, (share, end) in enumerate(zip(shares, shares.cumsum(axis=0), strict=True))
    ]
    ax.set_yticks(places, list(map(wrapped, data.policy.values)), fontsize="small", **AS_TEXT)
    ax.set(xlabel="share of paid rounds", xlim=(0, 1), ylim=(len(places) - 0.5, -0.5))
    legend(ax, bars, data.arm.values, below=True)
    return ax
