"""Running a sweep: first the checks, which write nothing, and then the missing trials."""

from __future__ import annotations

import contextlib
import functools
import warnings
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from cbwk_jax.benchmarks import met
from cbwk_jax.benchmarks.solving import check_benchmark
from cbwk_jax.core import checks
from cbwk_jax.core.protocols.environment import reacts
from cbwk_jax.engine.job import Job, check_empty_budgets, check_policy
from cbwk_jax.engine.ledger import STOPS
from cbwk_jax.migrations import sweeps as migrations
from cbwk_jax.runners import devices as placing
from cbwk_jax.runners.choice import ENGINES
from cbwk_jax.storage import identity
from cbwk_jax.sweeps import batches, dataset, manifest, spot_check, sweep_folder, tuning
from cbwk_jax.sweeps.dataset import Batch
from cbwk_jax.sweeps.experiment import Experiment, another_experiment
from cbwk_jax.sweeps.grids import Variant, candidates
from cbwk_jax.sweeps.manifest import Manifest
from cbwk_jax.types import Environment

_ADVICE = "Read it with `load` or `cbwk report`, or run the sweep in a new folder"


@dataclass(frozen=True)
class Options:
    """The options of `sweep` that are no part of the `Job`."""

    stop: str
    regret: bool | str
    batch_size: int | None
    note: str
    devices: Any
    engine: str
    progress: bool

    def __post_init__(self) -> None:
        checks.choice("stop", self.stop, STOPS)
        checks.choice("engine", self.engine, ENGINES)
        if self.batch_size is not None:
            checks.count("batch_size", self.batch_size)
        if isinstance(self.regret, str) and self.regret != "hindsight":
            raise ValueError(f'regret must be True, False or "hindsight", got {self.regret!r}')

    def benchmark(self, env: Environment) -> str | None:
        """The kind that regret is measured against, if any. A market has no fluid value."""
        if not self.regret:
            return None
        is_market = env.spec.auction and reacts(env)
        return "hindsight" if self.regret == "hindsight" or is_market else "fluid"


class SweepRunner:
    """The constructor raises ValueError for bad arguments, or a folder that it cannot resume."""

    def __init__(
        self, job: Job, variants: list[Variant], budgets: Any, folder: Path | None, options: Options
    ) -> None:
        for variant in candidates(variants):
            check_policy(f"policies[{variant.name!r}]", variant.policy, job.problem)
        check_empty_budgets(job, [x.policy for x in candidates(variants)], options.stop)
        self.benchmark = options.benchmark(job.env)
        keeps_means = self.benchmark == "hindsight" and reacts(job.env)
        self.rules = job.rules(options.stop, trace="means" if keeps_means else False)
        if keeps_means:
            met.check_solvable(job, self.rules)
        elif self.benchmark:
            check_benchmark(job, options.stop, self.benchmark)
        self.job, self.variants, self.folder, self.options = job, variants, folder, options
        self.devices = placing.choose_devices(options.devices, job.n_trials)
        experiment = Experiment(job, variants, options.stop, self.benchmark)
        self.earlier = manifest.earlier(folder) if folder else {}
        if self.earlier and (version := self.earlier["format"]) < migrations.OLDEST_RESUMABLE:
            raise ValueError(
                f"{folder} has storage format {version}, which is too old to resume. {_ADVICE}"
            )
        described = experiment.described()
        self.wanted: Manifest = {
            "format": manifest.FORMAT,
            "n_trials": job.n_trials,
            "labels": dataset.labels(job, variants, budgets, options.note),
            "experiment": described,
            "id": self.earlier.get("id") or manifest.hashed(described),
        }
        self.stored: list[Batch] = []
        if folder:
            self.wanted |= {"programs": experiment.programs(), "build": identity.build()}
        if folder and self.earlier:
            found = experiment.other_settings(self.earlier)
            if found := found or experiment.edits(self.earlier, self.wanted["programs"]):
                raise ValueError(f"{folder} {another_experiment(found)}. {_ADVICE}")
            self.stored = sweep_folder.read_batches(folder, self.earlier)
            self._check_stored(folder, experiment.has_users_code)
        elif not any(variant.tuning for variant in variants):
            _ = self._plan  # report an engine's refusal or a lack of memory at once

    @property
    def done(self) -> list[Batch]:
        return [batch for batch in self.stored if batch["trials"][1] <= self.job.n_trials]

    @property
    def _missing(self) -> list[tuple[int, int]]:
        return list(batches.missing_ranges(self.done, self.job.n_trials, self._plan[1]))

    @property
    def _kept_from(self) -> int:
        """The first trial of a stored batch that reaches past `n_trials`, or else `n_trials`."""
        later = self.stored[len(self.done) :]
        return later[0]["trials"][0] if later else self.job.n_trials

    @property
    def adds(self) -> bool:
        return not self.stored or any(start < self._kept_from for start, _ in self._missing)

    def _choices(self) -> dict[str, Any]:
        if self.earlier:
            return self.earlier["labels"].get("choices", {})
        is_shown = self.options.progress and leads(self.devices)
        how = self.job, self.options.stop, self.devices, self.options.engine, is_shown
        tuned = (variant for variant in self.variants if variant.tuning)
        return {v.name: tuning.choices(v, *how) for v in tuned}

    def _entries(
        self, job: Job, choices: dict[str, Any], engines: dict[str, str]
    ) -> tuple[list[batches.Entry], int]:
        where = self.devices
        entries = batches.entries_of(self.variants, choices, job, self.rules, where, engines)
        runners = [entry[0] for entry in entries]
        size = self.options.batch_size or batches.default_batch_size(job, runners, where)
        return entries, min(int(size), job.n_trials)

    @functools.cached_property
    def _plan(self) -> tuple[list[batches.Entry], int]:
        """What to play, and the size of a batch. This tunes, unless the choices are stored."""
        job, where, engine = self.job, self.devices, self.options.engine
        _check_memory(job, len(self.variants), 1, where)
        if choices := self._choices():
            self.wanted["labels"]["choices"] = choices
        kept = self.earlier.get("engines", {}) if engine == "auto" else {}
        asked = {variant.name: kept.get(variant.name, engine) for variant in self.variants}
        if not placing.on_cpu(where):  # the GPU layout depends on the scan's batch size
            job = replace(
                job, n_trials=self._entries(job, choices, dict.fromkeys(asked, "scan"))[1]
            )
        entries, size = self._entries(job, choices, asked)
        chosen = (runner.engine for runner, *_ in entries for _ in range(runner.n_variants))
        self.wanted["engines"] = dict(zip(asked, chosen, strict=True))
        _check_memory(self.job, len(self.variants), size, where)
        if placing.spans_processes(where):
            _check_processes_agree(self.wanted, size, self.stored)
        return entries, size

    def _play(self, job: Job, start: int, end: int) -> Batch:
        return batches.play_batch(job, self._plan[0], start, end, self.benchmark)

    def _replayed_difference(self, has_users_code: bool) -> str:
        """Equal traces need no replay, except that a user's callback can change unseen."""
        is_same = self.earlier["programs"] == self.wanted["programs"]
        if not self.stored or (is_same and not has_users_code):
            return ""
        padded, labels = replace(self.job, n_trials=self._plan[1]), self.wanted["labels"]
        is_suspect = (has_users_code or migrations.may_play_otherwise(self.stored)) and not is_same
        found = spot_check.difference(self.stored, self._play, padded, labels, is_suspect)
        return found and another_experiment([found])

    def _check_stored(self, folder: Path, has_users_code: bool) -> None:
        _ = self._plan  # planning chooses the engines
        for name, engine in self.earlier["engines"].items():
            if self.wanted["engines"][name] != engine:
                raise ValueError(
                    f'{folder} played {name!r} with engine="{engine}", and rounding differs '
                    'between engines. Resume it on that engine, or with engine="auto", or name '
                    "another folder"
                )
        named = {variant.name: variant.policy for variant in self.variants}
        fault = migrations.changed_learner(self.stored, named)
        fault = fault or self._replayed_difference(has_users_code)
        # If all parts are built in, a release made the change, and a finished sweep is returned.
        if fault and (self._missing or has_users_code):
            raise ValueError(f"{folder} {fault}. {_ADVICE}")
        if fault:
            warnings.warn(f"{folder} {fault}. To add trials, use a new folder", stacklevel=4)

    def run(self, bar: Any) -> tuple[Manifest, list[Batch]]:
        """Play and store what is missing. Each new trial advances the `bar`."""
        padded, wanted, done = replace(self.job, n_trials=self._plan[1]), self.wanted, self.done
        made_by = batches.made_by(self.devices, migrations.CORRECTIONS)
        stamp = {"made_by": made_by, "experiment": wanted["id"]}
        kept_from, adds = self._kept_from, self.adds
        with contextlib.ExitStack() as stack:
            write = None
            if self.folder and adds and leads(self.devices):
                found, extended = len(self.stored), manifest.extended(self.earlier, wanted)
                write = stack.enter_context(
                    sweep_folder.writing(self.folder, self.earlier, found, extended)
                )
            for start, end in self._missing:
                batch = self._play(padded, start, end) | {k: np.array(v) for k, v in stamp.items()}
                if start >= dataset.REFERENCE_TRIALS:
                    del batch["reference"]
                if write and start < kept_from:
                    write(batch)
                done.append(batch)
                bar.update(end - start)
        if placing.spans_processes(self.devices):
            multihost_utils.sync_global_devices("sweep written")
        if not adds:
            wanted |= {key: self.earlier[key] for key in ("format", "experiment")}
        return wanted, sorted(done, key=lambda batch: batch["trials"][0])


def leads(devices: tuple[Any, ...]) -> bool:
    """Whether this process is the one that writes and prints."""
    return not placing.spans_processes(devices) or jax.process_index() == 0


def progress_bar(runners: list[SweepRunner], is_shown: bool) -> Any:
    from tqdm import tqdm

    n_done = sum(batch["reward"].shape[2] for runner in runners for batch in runner.done)
    n_wanted = sum(runner.job.n_trials for runner in runners)
    is_shown = is_shown and leads(runners[0].devices)
    return tqdm(total=n_wanted, initial=n_done, unit="trial", disable=not is_shown)


def _check_memory(job: Job, n_policies: int, batch_size: int, devices: tuple[Any, ...]) -> None:
    k, runs = job.env.spec.n_prices, n_policies * len(job.budgets)
    checks.fits_in_memory(
        f"n_trials={job.n_trials} with batch_size={batch_size}, for {runs} policies and budgets,",
        "sweep fewer at a time",
        on_host=runs * 12 * (4 + k) * job.n_trials,
        on_each=runs * 1600 * (1 + 3 * k) * batch_size / len(devices),
        devices=devices,
    )


def _check_processes_agree(wanted: Manifest, batch_size: int, stored: list[Batch]) -> None:
    """Processes that disagree would play different trials, so none writes until all agree."""
    call = [wanted[key] for key in ("n_trials", "labels", "experiment", "engines")]
    plan = f"{call} {batch_size} {[batch['trials'].tolist() for batch in stored]}"
    multihost_utils.assert_equal(
        np.uint32(zlib.crc32(plan.encode())),
        "every process must make the same call to sweep and see the same folder `out`.",
    )
