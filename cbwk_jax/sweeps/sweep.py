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
from cbwk_jax.draws import STREAM_VERSION
from cbwk_jax.engine.choice import ENGINES
from cbwk_jax.engine.devices import choose_devices, spans_processes
from cbwk_jax.engine.job import check_policy, checked_job
from cbwk_jax.engine.ledger import STOPS
from cbwk_jax.sweeps import batches, corrections, dataset, store
from cbwk_jax.sweeps.fingerprint import describe
from cbwk_jax.sweeps.grids import Grid, expand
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
    from tqdm import tqdm

    job = checked_job(env, horizon, budgets, n_trials, seed, 0)
    stop = _checks.choice("stop", stop, STOPS)
    engine = _checks.choice("engine", engine, ENGINES)
    variants = expand(policies)
    for variant in variants:
        check_policy(f"policies[{variant.name!r}]", variant.policy, job)
    where = choose_devices(devices, job.n_trials)
    folder = None if out is None else Path(out).expanduser()

    contents = {
        "seed": job.seed,
        "horizon": job.horizon,
        "budgets": job.budgets,
        "stop": stop,
        "regret": bool(regret),
        "random_stream": STREAM_VERSION,
        "precision": job.budgets.dtype.name,
        "policy names": ", ".join(variant.name for variant in variants),
        "env": env,
        "policies": {variant.name: variant.policy for variant in variants},
    }
    manifest: dict[str, Any] = {
        "format": store.FORMAT,
        "n_trials": job.n_trials,
        "labels": dataset.labels(env.spec, variants, budgets, job.horizon, str(note)),
        "experiment": dict(describe("", contents)),
    }
    earlier = store.stored_manifest(folder, manifest) if folder else {}
    engines = earlier.get("engines", {})
    asked = {v.name: engines.get(v.name, engine) if engine == "auto" else engine for v in variants}
    players = batches.players_of(variants, job, stop, where, asked)
    chosen = (player.engine for player in players for _ in range(player.n_variants))
    manifest["engines"] = dict(zip(asked, chosen, strict=True))
    size = batches.default_batch_size(job, players, where)
    if batch_size is not None:
        size = min(_checks.count("batch_size", batch_size), job.n_trials)
    _check_memory(job, len(variants), size)
    stamp = {"made_by": batches.made_by(where), "experiment": store.experiment_id(manifest)}

    shared = spans_processes(where)
    leads = not shared or jax.process_index() == 0
    with contextlib.ExitStack() as stack:
        if folder and leads:
            stack.enter_context(store.writing(folder, manifest))
        stored = _stored(folder, manifest, size, shared)
        done = [batch for batch in stored if batch["trials"][1] <= job.n_trials]
        missing = list(batches.missing_ranges(done, job.n_trials, size))
        is_unchecked = earlier.get("format") == 1
        if is_unchecked and (fault := corrections.wrong_fluid_value(stored, job, where, engine)):
            if missing:
                raise ValueError(f"{folder} {fault}")
            warnings.warn(f"{folder} {fault}", stacklevel=2)
        if not missing:
            manifest["format"] = earlier.get("format", store.FORMAT)
        elif folder and leads:
            store.write_manifest(folder, manifest)
        bar = tqdm(
            total=job.n_trials,
            initial=sum(int(np.diff(batch["trials"])[0]) for batch in done),
            unit="trial",
            disable=not (progress and leads),
        )
        stack.enter_context(bar)
        for start, end in missing:
            batch = batches.play_batch(replace(job, n_trials=size), players, start, end, regret)
            done.append(batch | {key: np.array(text) for key, text in stamp.items()})
            # Asked for fewer trials than are stored, it replays a batch's head and keeps the whole.
            overlaps = any(b["trials"][0] < end and start < b["trials"][1] for b in stored)
            if folder and leads and not overlaps:
                store.write_batch(folder, done[-1])
            bar.update(end - start)
    if shared:
        multihost_utils.sync_global_devices("sweep written")
    return _results(manifest, sorted(done, key=lambda batch: batch["trials"][0]))


def _check_memory(job: Any, n_policies: int, batch_size: int) -> None:
    k, runs = job.env.spec.n_resources, n_policies * len(job.budgets)
    _checks.fits_in_memory(
        f"n_trials={job.n_trials} with batch_size={batch_size}, for {runs} policies and budgets,",
        runs * (12 * (4 + k) * job.n_trials + 1600 * (1 + 3 * k) * batch_size),
        "sweep fewer at a time",
    )


def _stored(
    folder: Path | None, manifest: dict[str, Any], batch_size: int, shared: bool
) -> list[store.Batch]:
    """The finished batches. Processes must agree on them, or they would play different trials."""
    if shared:
        multihost_utils.sync_global_devices("sweep opened")
    stored = store.read_batches(folder, manifest) if folder and folder.exists() else []
    if shared:
        plan = f"{manifest} {batch_size} {[batch['trials'] for batch in stored]}"
        multihost_utils.assert_equal(
            np.uint32(zlib.crc32(plan.encode())),
            "every process must make the same call to sweep and see the same folder `out`.",
        )
    return stored


def _results(manifest: dict[str, Any], done: list[store.Batch]) -> xr.Dataset:
    results = dataset.assemble(manifest, done)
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
    manifest = store.read_manifest(path)
    done = store.read_batches(path, manifest)
    n_done, n_wanted = sum(batch["reward"].shape[2] for batch in done), manifest["n_trials"]
    state = f"the sweep in {path} is unfinished: it holds {n_done} of {n_wanted} trials"
    if not done:
        raise ValueError(state)
    if n_done < n_wanted:
        warnings.warn(state, stacklevel=2)
    return _results(manifest, done)
