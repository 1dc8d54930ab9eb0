"""`sweep` and `load`."""

from __future__ import annotations

import contextlib
import os
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from cbwk_jax import _checks
from cbwk_jax.engine import devices as placing
from cbwk_jax.engine.choice import ENGINES
from cbwk_jax.engine.job import Job, check_policy, checked_job
from cbwk_jax.engine.ledger import STOPS
from cbwk_jax.sweeps import batches, corrections, dataset, identity, manifest, store
from cbwk_jax.sweeps.dataset import Batch
from cbwk_jax.sweeps.grids import Grid, expand
from cbwk_jax.sweeps.manifest import Manifest
from cbwk_jax.types import Environment, Policy

if TYPE_CHECKING:
    import xarray as xr


def sweep(
    env: Environment,
    policies: Mapping[str, Policy | Grid],
    horizon: int,
    budgets: Any,
    n_trials: int = 1,
    seed: int = 0,
    *,
    out: str | os.PathLike[str] | None = None,
    stop: str = "strict",
    regret: bool = True,
    batch_size: int | None = None,
    note: str = "",
    progress: bool = True,
    devices: Sequence[Any] | None = None,
    engine: str = "auto",
) -> xr.Dataset:
    """Play every policy at every budget on the same draws, in batches of bounded memory.

    Args:
        env: As in `run_trials`, like `horizon`, `budgets`, `n_trials`, `seed`, `stop`, `devices`.
        policies: By name. A `grid` may stand in place of a policy.
        out: A folder that keeps each finished batch. The same call resumes there, and a larger
            `n_trials` extends it. A different experiment raises ValueError and changes nothing.
        regret: Whether to solve for the fluid value, which takes time where every trial has its
            own instance.
        batch_size: Trials per batch. By default, a few seconds' worth that fill the devices.
        note: Text to keep with the results. The command's figures show it.
        progress: Whether to show a bar.
        engine: As in `run_trials`, chosen for each policy. A stored sweep resumes on its own.

    Returns:
        `reward`, `regret`, `spent`, `rounds` and `finite` over (policy, budget, trial), and the
        means and standard deviations over trials of the curves and of each arm's `pulls`.
    """
    job = checked_job(env, horizon, budgets, n_trials, seed, 0)
    stop = _checks.choice("stop", stop, STOPS)
    engine = _checks.choice("engine", engine, ENGINES)
    size = None if batch_size is None else _checks.count("batch_size", batch_size)
    variants = expand(policies)
    for variant in variants:
        check_policy(f"policies[{variant.name!r}]", variant.policy, job)
    where = placing.choose_devices(devices, job.n_trials)
    folder = None if out is None else Path(out).expanduser()

    experiment = identity.Experiment(job, variants, stop, bool(regret))
    wanted: Manifest = {
        "format": manifest.FORMAT,
        "n_trials": job.n_trials,
        "labels": dataset.labels(env.spec, variants, budgets, job.horizon, str(note)),
        "experiment": experiment.described(),
    }
    earlier, edits = manifest.earlier(folder) if folder else {}, []
    if folder:
        wanted |= experiment.computation()
    if folder and earlier:
        edits = experiment.edited_sources(folder, earlier, wanted)
        wanted["experiment"] = earlier["experiment"]  # the batches hold its hash

    engines = earlier.get("engines", {}) if placing.on_cpu(where) else {}
    asked = {v.name: engines.get(v.name, engine) if engine == "auto" else engine for v in variants}
    players = batches.players_of(variants, job, stop, where, asked)
    chosen = (player.engine for player in players for _ in range(player.n_variants))
    wanted["engines"] = dict(zip(asked, chosen, strict=True))
    size = min(size or batches.default_batch_size(job, players, where), job.n_trials)
    _check_memory(job, len(variants), size, where)

    def play(job: Job, start: int, end: int) -> Batch:
        return batches.play_batch(job, players, start, end, regret)

    stored = store.read_batches(folder, earlier) if folder and earlier else []
    if shared := placing.spans_processes(where):
        _check_processes_agree(wanted, size, stored)
    done = [batch for batch in stored if batch["trials"][1] <= job.n_trials]
    missing = list(batches.missing_ranges(done, job.n_trials, size))
    # Asked for fewer trials than are stored, it plays a batch's head again and keeps the whole.
    kept_from = stored[len(done)]["trials"][0] if len(done) < len(stored) else job.n_trials
    adds, padded = any(start < kept_from for start, _ in missing), replace(job, n_trials=size)
    if folder and earlier:
        identity.check_engines(folder, earlier, wanted)
        fault = earlier["format"] == 1 and corrections.wrong_fluid_value(stored, job, where, engine)
        fault = fault or corrections.wrong_lagrange_step(stored, job, variants)
        fault = fault or identity.replayed_difference(earlier, wanted, edits, stored, play, padded)
        # With no code of the user's in it, a release made the change, and the folder still opens.
        if fault and (missing or wanted["code"]):
            raise ValueError(f"{folder} {fault}")
        if fault:
            warnings.warn(f"{folder} {fault}", stacklevel=2)

    leads = not shared or jax.process_index() == 0
    with contextlib.ExitStack() as stack:
        write = None
        if folder and adds and leads:
            extended = manifest.extended(earlier, wanted)
            write = stack.enter_context(store.writing(folder, earlier, len(stored), extended))
        bar = stack.enter_context(_bar(job.n_trials, done, progress and leads))
        made_by = batches.made_by(where, corrections.MADE)
        stamp = {"made_by": made_by, "experiment": manifest.experiment_id(wanted)}
        for start, end in missing:
            done.append(play(padded, start, end) | {k: np.array(v) for k, v in stamp.items()})
            if start >= dataset.WITNESSES:
                del done[-1]["witness"]
            if write and start < kept_from:
                write(done[-1])
            bar.update(end - start)
    if shared:
        multihost_utils.sync_global_devices("sweep written")
    wanted["format"] = manifest.FORMAT if adds else earlier["format"]
    return _results(wanted, sorted(done, key=lambda batch: batch["trials"][0]))


def _bar(n_trials: int, done: list[Batch], is_shown: bool) -> Any:
    from tqdm import tqdm

    n_done = sum(batch["reward"].shape[2] for batch in done)
    return tqdm(total=n_trials, initial=n_done, unit="trial", disable=not is_shown)


def _check_memory(job: Job, n_policies: int, batch_size: int, devices: tuple[Any, ...]) -> None:
    k, runs = job.env.spec.n_resources, n_policies * len(job.budgets)
    _checks.fits_in_memory(
        f"n_trials={job.n_trials} with batch_size={batch_size}, for {runs} policies and budgets,",
        "sweep fewer at a time",
        on_host=runs * 12 * (4 + k) * job.n_trials,
        on_each=runs * 1600 * (1 + 3 * k) * batch_size / len(devices),
        devices=devices,
    )


def _check_processes_agree(wanted: Manifest, batch_size: int, stored: list[Batch]) -> None:
    """Else they would play different trials. None of them writes until all have got here."""
    call = [wanted[key] for key in ("n_trials", "labels", "experiment", "engines")]
    plan = f"{call} {batch_size} {[batch['trials'].tolist() for batch in stored]}"
    multihost_utils.assert_equal(
        np.uint32(zlib.crc32(plan.encode())),
        "every process must make the same call to sweep and see the same folder `out`.",
    )


def _results(described: Manifest, done: list[Batch]) -> xr.Dataset:
    results = dataset.assemble(described, done)
    if n_flagged := int((~results.finite).sum()):
        warnings.warn(
            f"{n_flagged} of {results.finite.size} runs went non-finite; `finite` flags them, "
            "their reward is NaN, and the mean curves leave them out",
            stacklevel=3,
        )
    return results


def load(folder: str | os.PathLike[str]) -> xr.Dataset:
    """The results that `sweep` stored in a folder.

    An unfinished sweep gives its finished trials, with a warning that says how many they are.
    """
    path = Path(folder).expanduser()
    stored = manifest.read(path)
    done = store.read_batches(path, stored)
    n_done, n_wanted = sum(batch["reward"].shape[2] for batch in done), stored["n_trials"]
    state = f"the sweep in {path} is unfinished: it holds {n_done} of {n_wanted} trials"
    if not done:
        raise ValueError(state)
    if n_done < n_wanted:
        warnings.warn(state, stacklevel=2)
    return _results(stored, done)
