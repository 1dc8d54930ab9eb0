"""All the bidders of a market, by round."""

from __future__ import annotations

from functools import partial
from typing import Any

from cbwk_jax.core.lazy import xr
from cbwk_jax.plots._by_round import curves
from cbwk_jax.plots._figures import panels
from cbwk_jax.plots._picking import pick, picked


def _by_bidder(data: xr.Dataset) -> xr.Dataset:
    """The curves of the policy and of its rivals, with the bidders in place of policies."""
    rivals = data.rival[data.rival_reward.notnull().any("trial")].values  # a study pads this axis
    seats = [data.assign_coords(policy=data.policy.item())]
    for rival in rivals:
        own = data.sel(rival=rival, drop=True).assign_coords(policy=f"rival {rival}")
        names = "spent", "spent_std", "prices", "prices_std"
        seats.append(own.assign({f"curve_{x}": own[f"recorded_rival_{x}"] for x in names}))
    kept = ["curve_spent", "curve_spent_std", "curve_prices", "curve_prices_std", "finite"]
    return xr.concat([seat[kept] for seat in seats], "policy", coords="minimal", compat="override")


def bidders(
    results: xr.Dataset,
    *,
    policy: str | None = None,
    budget: Any = None,
    env: str | None = None,
    horizon: int | None = None,
    figure: Any = None,
) -> Any:
    """The spending and the prices of every bidder in a market, in two panels.

    Args:
        policy: Whose runs to show, since the rivals react to it. Needed if there are several.
        figure: A Matplotlib figure to draw on, in place of a new one.
    """
    from matplotlib import pyplot

    data = pick(
        picked(results, env=env, horizon=horizon, budget=budget, resource=None), "policy", policy
    )
    if "rival_reward" not in data or data.rival_reward.isnull().all():
        raise ValueError("results hold no rivals; sweep an envs.market")
    labels = {"curve_spent": "spent", "curve_prices": "price, in value per unit spent"}
    by_bidder = _by_bidder(data)
    each = [partial(curves, by_bidder, name, label) for name, label in labels.items()]
    return panels(figure or pyplot.figure(), [each])
