"""`study`: a sweep for each environment and horizon."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cbwk_jax.core import checks
from cbwk_jax.core.labels import by_resource
from cbwk_jax.core.lazy import xr
from cbwk_jax.engine.job import checked_job
from cbwk_jax.storage import lock
from cbwk_jax.sweeps import cells, dataset, study_folder
from cbwk_jax.sweeps.cells import Cell
from cbwk_jax.sweeps.grids import Variant, expand
from cbwk_jax.sweeps.runner import Options, SweepRunner, leads, progress_bar
from cbwk_jax.sweeps.sweep import warn_of_edges, warn_of_flags
from cbwk_jax.types import Environment, Policy

_OWN_NAMES = {"env", "horizon", "played"}


def study(
    envs: Mapping[str, Environment],
    policies: Mapping[str, Any],
    horizons: Sequence[int],
    budgets: Mapping[str, Any],
    n_trials: int = 1,
    seed: int = 0,
    *,
    out: str | os.PathLike[str] | None = None,
    stop: str = "strict",
    regret: bool | str = True,
    batch_size: int | None = None,
    note: str = "",
    progress: bool = True,
    devices: Sequence[Any] | None = None,
    engine: str = "auto",
    periods: int | None = None,
    carry_over: bool = False,
    constraints: Any = None,
    minimize: str | None = None,
) -> xr.Dataset:
    """Play every policy in every environment, at every horizon and budget.

    Each environment and horizon is a `sweep` with the same seed. See `sweep` for other arguments.

    Args:
        envs: By name.
        policies: By name, as in `sweep`. One that depends on the cell is given as a function of
            `(env, horizon)`, such as `lambda env, T: policies.best_mix(env)`.
        horizons: The results list them in rising order.
        budgets: By name. Each is a function of the horizon, such as `lambda T: T**0.5`, or a
            constant; either gives one number, or one for each resource.
        out: A folder that keeps each finished batch. The same call resumes there. More trials,
            horizons or environments extend it, and play only what is new.
        constraints: A list, or a function of `(env, horizon)` that gives one.

    Returns:
        What `sweep` returns, over `env` and `horizon` as well.
    """
    options = Options(stop, regret, batch_size, str(note), devices, engine, progress)
    envs = _named("envs", envs, "{'linear': env}")
    budgets = _named("budgets", budgets, "{'√T': lambda T: T**0.5}")
    policies = _named("policies", policies, "{'auto': policy}")
    asked = list(itertools.product(envs, horizons := _horizons(horizons)))
    folder = None if out is None else Path(out).expanduser()
    earlier = study_folder.earlier(folder) if folder else {}
    stored = study_folder.budget_places(earlier)
    # Before adding a cell, check every stored one, so that a folder never mixes experiments.
    checked = asked if {*asked} <= {*stored} else list(dict.fromkeys([*stored, *asked]))

    runners, places = {}, {}
    for cell in checked:
        name, horizon = cell
        if name not in envs:
            raise ValueError(f"{folder} also holds the env {name!r}; pass it too, to add cells")
        with _naming(cell):
            amounts, places[cell] = _amounts(budgets, envs[name], horizon)
            if stored.get(cell, places[cell]) != places[cell]:
                raise ValueError(f"{folder} holds other budgets, named {list(stored[cell])}")
            stated = constraints(envs[name], horizon) if callable(constraints) else constraints
            rest = periods, carry_over, stated, minimize
            job = checked_job(envs[name], horizon, amounts, n_trials, seed, 0, *rest)
            variants = _variants(policies, envs[name], horizon)
            own = study_folder.cell_folder(folder, cell) if folder else None
            runners[cell] = SweepRunner(job, variants, amounts, own, options)
    if len({tuple(v.name for v in runner.variants) for runner in runners.values()}) > 1:
        raise ValueError("a grid must have the same points in every cell; scale them inside it")

    playing = [runners[cell] for cell in asked]
    with contextlib.ExitStack() as stack:
        if folder and leads(playing[0].devices) and any(runner.adds for runner in playing):
            stack.enter_context(lock.locked(folder))
            if study_folder.earlier(folder) != earlier:
                raise lock.busy(folder)
            added = {cell: places[cell] for cell in asked}
            study_folder.write(folder, study_folder.extended(earlier, added, int(n_trials)))
        bar = stack.enter_context(progress_bar(playing, progress))
        sweeps = {cell: dataset.assemble(*runners[cell].run(bar)) for cell in asked}
    results = cells.joined(sweeps, places, list(envs), horizons)
    warn_of_flags(results)
    warn_of_edges(results)
    return results


def _named(name: str, given: Any, example: str) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not given or len({*map(str, given)}) < len(given):
        raise ValueError(f"{name} must be a dict with a name for each, like {example}")
    return {str(key): value for key, value in given.items()}


def _horizons(given: Any) -> list[int]:
    if np.ndim(given) != 1 or not len(given) or len(set(np.asarray(given).tolist())) < len(given):
        raise ValueError(f"horizons must be a list of different integers, got {given!r}")
    return sorted(checks.count("each horizon", horizon) for horizon in given)


@contextlib.contextmanager
def _naming(cell: Cell) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"env {cell[0]!r} at horizon {cell[1]}: {error}") from error


def _amounts(
    budgets: Mapping[str, Any], env: Environment, horizon: int
) -> tuple[np.ndarray, dict[str, int]]:
    """The distinct budgets `[n, K]`, and each name's index among them."""
    spec = checks.kind("each env", env, Environment, "envs.linear()").spec
    k, rows = spec.n_resources, {}
    for name, rule in budgets.items():
        amount = rule(horizon) if callable(rule) else rule
        amount = by_resource(f"budget {name!r}", amount, spec.resource_names, k)
        if checks.amounts(f"budget {name!r}", amount).shape not in ((), (k,)):
            raise ValueError(f"budget {name!r} must give one number or {k}, got {amount!r}")
        rows[name] = tuple(np.broadcast_to(np.asarray(amount, float), k))
    distinct = list(dict.fromkeys(rows.values()))
    return np.array(distinct), {name: distinct.index(row) for name, row in rows.items()}


def _variants(policies: Mapping[str, Any], env: Environment, horizon: int) -> list[Variant]:
    variants = expand(
        {
            name: entry(env, horizon)
            if callable(entry) and not isinstance(entry, Policy)
            else entry
            for name, entry in policies.items()
        }
    )
    dataset.refuse_parameters(_OWN_NAMES, variants)
    return variants
