"""Joining a study's cells, each a sweep of one environment and horizon, into one dataset."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from cbwk_jax.core.lazy import xr

Cell = tuple[str, int]  # an environment's name, and a horizon
_NOT_PLAYED: dict[str, Any] = {"finite": False, "played": False, "rounds": 0}


def _by_name(sweep: xr.Dataset, budgets: Mapping[str, int]) -> xr.Dataset:
    """Label the budget axis by name. `budgets` has each name's index, which equal amounts share."""
    named = sweep.isel(budget=list(budgets.values())).assign_coords(budget=list(budgets))
    return named.assign(played=("trial", np.ones(sweep.sizes["trial"], bool)))


def _attributes(cells: Mapping[Cell, xr.Dataset]) -> dict[str, Any]:
    each = [cell.attrs for cell in cells.values()]
    attrs = {key: each[0][key] for key in ("seed", "stop", "random_stream", "note")}
    attrs |= {key: each[0][key] for key in ("periods", "carry_over", "minimize") if key in each[0]}
    for key in ("engine", "versions", "device"):
        attrs[key] = "; ".join(dict.fromkeys(own[key] for own in each))
    experiments = {env: json.loads(cell.experiment) for (env, _), cell in cells.items()}
    shared = {
        env: {key: value for key, value in own.items() if key not in ("horizon", "budgets")}
        for env, own in experiments.items()
    }
    return attrs | {
        "n_trials_done": sum(own["n_trials_done"] for own in each),
        "experiment": json.dumps(shared),
    }


def joined(
    sweeps: Mapping[Cell, xr.Dataset],
    budgets: Mapping[Cell, Mapping[str, int]],
    envs: list[str],
    horizons: list[int],
) -> xr.Dataset:
    """Rounds, arms and resources are the unions of the cells', with NaN where a cell has none."""
    cells = {key: _by_name(sweep, budgets[key]) for key, sweep in sweeps.items()}
    axes: dict[Any, Any] = {}
    for dim, index in (pair for cell in cells.values() for pair in cell.indexes.items()):
        axes[dim] = list(dict.fromkeys([*axes.get(dim, []), *index.tolist()]))
    axes |= {dim: sorted(axes[dim]) for dim in ("trial", "round")}
    samples = {name: x for cell in cells.values() for name, x in cell.variables.items()}
    samples = {name: x for name, x in samples.items() if name not in axes}
    blanks = {
        name: _NOT_PLAYED.get(str(name), "" if x.dtype.kind == "U" else np.nan)
        for name, x in samples.items()
    }
    cells = {key: cell.reindex(axes, fill_value=blanks) for key, cell in cells.items()}

    def over_cells(name: Any) -> xr.Variable:
        parts = {key: cell.variables[name] for key, cell in cells.items() if name in cell.variables}
        # Where a world reacts, its benchmark also has an axis of policies.
        first = max(parts.values(), key=np.ndim)
        parts = {key: part.set_dims(dict(first.sizes)) for key, part in parts.items()}
        is_label = first.dims == ("policy",) and all(map(first.equals, parts.values()))
        if is_label:
            return first
        order = itertools.product(envs, horizons)
        values = [
            parts[key].values if key in parts else np.full(first.shape, blanks[name])
            for key in order
        ]
        stacked = np.stack(values).reshape(len(envs), len(horizons), *first.shape)
        return xr.Variable(("env", "horizon", *first.dims), stacked)

    results = xr.Dataset(
        {name: over_cells(name) for name in samples},
        {"env": envs, "horizon": horizons} | axes,
        _attributes(sweeps),
    ).set_coords({name for cell in cells.values() for name in cell.coords})
    return results.drop_vars("played") if results.played.all() else results
