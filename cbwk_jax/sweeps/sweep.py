"""`sweep` and `load`, and the warnings about their results, which `study` gives too."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cbwk_jax.core.intervals import flagged
from cbwk_jax.core.lazy import xr
from cbwk_jax.engine.job import budgets_by_name, checked_job
from cbwk_jax.sweeps import dataset, study_folder, sweep_folder
from cbwk_jax.sweeps.grids import Grid, Tuning, expand
from cbwk_jax.sweeps.runner import Options, SweepRunner, progress_bar
from cbwk_jax.types import Constraint, Environment, Policy


def warn_of_flags(results: xr.Dataset) -> None:
    if n_flagged := int(flagged(results).sum()):
        warnings.warn(
            f"{n_flagged} of {results.finite.size} runs went non-finite; `finite` flags them, "
            "their reward is NaN, and the mean curves leave them out",
            stacklevel=3,
        )


def warn_of_edges(results: xr.Dataset) -> None:
    if results.get("on_edge") is None or results.get("choice") is None:
        return
    for name in results.policy.values.tolist():
        own = results.sel(policy=name)
        if len(choices := own.choice.values[own.on_edge.values != ""]):
            warnings.warn(
                f"tune chose the edge of the grid or range for {name!r} in {len(choices)} of "
                f"{own.choice.size} cells, as with {choices[0]}; a wider one may do better. "
                "`on_edge` names the parameters",
                stacklevel=3,
            )


def sweep(
    env: Environment,
    policies: Mapping[str, Policy | Grid | Tuning],
    horizon: int,
    budgets: Any,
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
    constraints: Sequence[Constraint] | None = None,
    minimize: str | None = None,
) -> xr.Dataset:
    """Play every policy at every budget on the same draws, in batches of bounded memory.

    Args:
        env: As in `run_trials`, like `horizon`, `budgets`, `n_trials`, `seed`, `stop`, `devices`,
            `periods`, `carry_over`, `constraints` and `minimize`.
        policies: By name. Each is a policy, a `grid` of policies, or a `tune` of a grid.
        out: A folder that keeps each finished batch. The same call resumes there, and a larger
            `n_trials` extends it. A different experiment raises ValueError and changes nothing.
        regret: True measures regret against `fluid_value`, which takes time if every trial has its
            own instance. `"hindsight"` measures it against `hindsight_value`, which is solved for
            every trial. In a world that reacts it uses the rounds that each run met, and in a
            market so does True. False leaves regret out.
        batch_size: Trials per batch. By default, a few seconds' worth that fill the devices.
        note: Text to keep with the results. The command's figures show it.
        progress: Whether to show a bar.
        engine: As in `run_trials`, chosen for each policy. A stored sweep keeps its engines.

    Returns:
        `reward`, `regret`, `spent`, `rounds` and `finite` over (policy, budget, trial), and the
        means and standard deviations over trials of the curves and of each arm's `pulls`.
        A value that a policy records as `x` is the curve `recorded_x`. Constraints add each
        trial's `violation`, and the share of trials that `met` each.
    """
    rest = periods, carry_over, constraints, minimize
    job = checked_job(env, horizon, budgets, n_trials, seed, 0, *rest)
    options = Options(stop, regret, batch_size, str(note), devices, engine, progress)
    folder = None if out is None else Path(out).expanduser()
    runner = SweepRunner(
        job, expand(policies), budgets_by_name(budgets, job.env.spec), folder, options
    )
    with progress_bar([runner], progress) as bar:
        results = dataset.assemble(*runner.run(bar))
    warn_of_flags(results)
    warn_of_edges(results)
    return results


def load(folder: str | os.PathLike[str]) -> xr.Dataset:
    """The results that `sweep` or `study` stored in a folder, in any storage format.

    It warns if the run is unfinished, and returns the finished trials. It also warns if the folder
    is too old to resume and the release that wrote it had a fault that may affect the results.
    """
    path = Path(folder).expanduser()
    is_study = (path / study_folder.NAME).exists()
    results, n_wanted = study_folder.load(path) if is_study else sweep_folder.load(path)
    n_done = 0 if results is None else results.attrs["n_trials_done"]
    kind = "study" if is_study else "sweep"
    state = f"the {kind} in {path} is unfinished: it holds {n_done} of {n_wanted} trials"
    if results is None:
        raise ValueError(state)
    if n_done < n_wanted:
        warnings.warn(state, stacklevel=2)
    warn_of_flags(results)
    return results
