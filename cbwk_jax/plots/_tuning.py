"""The progress of a search."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cbwk_jax.plots._figures import legend, opened
from cbwk_jax.sweeps.fitting import Fit

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def learning_curve(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Each generation's mean objective, against the runs that `fit` had played by then.

    Every generation meets new trials, so its mean is noisy. The line averages a tenth of them.
    """
    name = "spent" if "spent" in fit.history else "reward"
    if name not in fit.history:
        raise ValueError("this fit played no trials, since its grid has one point")
    ax, values = opened(ax, ""), fit.history[name]
    smooth = values.rolling(max(len(values) // 10, 1), min_periods=1, center=True).mean()
    lines = ax.plot(values, ".", color="C0", alpha=0.4, markersize=4) + ax.plot(smooth, color="C0")
    ax.set(xlabel="runs played", ylabel=f"mean {name}")
    legend(ax, lines, ["one generation", "moving average"])
    return ax
