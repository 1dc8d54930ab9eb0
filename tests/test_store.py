"""A sweep's folder on real disks and clusters, and after people have touched it."""

import errno
import fcntl
import json
import operator
import os
import socket
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
import xarray as xr

import cbwk_jax as cb
from cbwk_jax.sweeps import batches
from tests.test_sweep import aupd, contents, sample, sweep


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK], ids=["Lustre", "NFS"])
def no_flock(request, monkeypatch):
    def flock(*args):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr("cbwk_jax.storage.lock.LEASE_SECONDS", 0.6)


@pytest.mark.thorough
def test_without_flock_a_live_writer_is_respected_and_a_dead_one_is_not(
    tmp_path, no_flock, monkeypatch
):
    markers, play = {}, batches.play_batch

    def intruding(*args):
        if not markers:
            markers.update({path: path.read_text() for path in tmp_path.glob(".l*")})
            with pytest.raises(RuntimeError, match="another sweep is writing"):
                sweep(tmp_path)
        return play(*args)

    monkeypatch.setattr(batches, "play_batch", intruding)
    sweep(tmp_path, n_trials=6)
    assert any(socket.gethostname() in text for text in markers.values())
    for path, text in markers.items():  # as a job that was killed on another node leaves them
        path.write_text(text.replace(socket.gethostname(), "another-node"))
    assert sweep(tmp_path).sizes["trial"] == 14


def test_a_batch_that_may_not_be_read_is_not_called_damaged(tmp_path, monkeypatch):
    def guarded(path, *args, open=Path.open, **options):
        if path.suffix == ".npz":
            raise PermissionError(errno.EACCES, "Permission denied")
        return open(path, *args, **options)

    folder = sample("format-2", tmp_path)
    monkeypatch.setattr(Path, "open", guarded)
    with pytest.raises(PermissionError, match="could not read .*npz: Permission denied$"):
        cb.load(folder)


EDITS = {
    "a budget": lambda m: m["labels"].update(budgets=[[6.0]]),
    "an arm": lambda m: m["labels"]["arms"].reverse(),
    "one arm less": lambda m: m["labels"]["arms"].pop(),
    "a parameter": lambda m: m["labels"]["parameters"][1].update(beta=0.2),
    "a policy": lambda m: m["labels"]["policies"].reverse(),
    "the rounds": lambda m: m["labels"]["rounds"].reverse(),
    "the seed": lambda m: m["experiment"].update(seed="8"),
    "no resources": lambda m: m["labels"].pop("resources"),
    "no note": lambda m: m["labels"].pop("note"),
    "no stop": lambda m: m["experiment"].pop("stop"),
    "no labels": lambda m: m.update(labels=None),
}


def edited(folder, edit):
    manifest = json.loads((folder / "experiment.json").read_text())
    edit(manifest)
    (folder / "experiment.json").write_text(json.dumps(manifest))
    return folder


@pytest.mark.parametrize("version", [1, 2, 3, 4])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_manifest_is_blamed_and_no_batch(tmp_path, version, edit):
    with pytest.raises(ValueError, match="experiment.json is damaged or was edited") as error:
        cb.load(edited(sample(f"format-{version}", tmp_path), EDITS[edit]))
    assert "delete" not in str(error.value)


def test_the_note_may_be_reworded_and_no_other_label(tmp_path):
    folder = edited(sample("format-3", tmp_path), lambda m: m["labels"].update(note="final"))
    assert cb.load(folder).note == "final"
    with pytest.raises(ValueError, match="fails its checksum"):
        cb.load(edited(folder, lambda m: m["labels"].update(resources=["euros"])))


def test_a_batch_that_lacks_an_array_is_named(tmp_path):
    path = min(sample("format-2", tmp_path).glob("trials-*"))
    with np.load(path) as stored:
        arrays = {name: stored[name] for name in stored if name != "spent"}
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=rf"{path.name} is damaged \(it lacks spent"):
        cb.load(path.parent)


def test_a_finished_sweep_repeats_from_a_read_only_folder(tmp_path, monkeypatch):
    def refuse(*args, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    whole, before = sweep(tmp_path), contents(tmp_path)
    monkeypatch.setattr(filelock.BaseFileLock, "acquire", refuse)  # root ignores permissions
    xr.testing.assert_identical(sweep(tmp_path), whole)
    assert sweep(tmp_path, n_trials=7).sizes["trial"] == 7 and contents(tmp_path) == before
    with pytest.raises(OSError, match="cannot add trials to .*Read-only"):
        sweep(tmp_path, n_trials=15)


@pytest.mark.thorough
def test_extending_does_work_in_proportion_to_the_batches(tmp_path, monkeypatch):
    def steps_to_double(n):
        sweep(tmp_path / str(n), n_trials=n, batch_size=1)
        steps = []

        def count(frame, event, arg):
            if frame.f_code.co_filename.endswith(("sweep.py", "sweep_folder.py")):
                steps.append(event)
                return count

        sys.settrace(count)
        try:
            sweep(tmp_path / str(n), n_trials=2 * n, batch_size=1)
        finally:
            sys.settrace(None)
        return len(steps)

    one = batches.play_batch
    made = {}

    def alike(job, players, start, stop, regret):
        made[0] = made.get(0) or one(job, players, start, stop, regret)
        return made[0] | {"trials": np.array([start, stop])}

    monkeypatch.setattr(batches, "play_batch", alike)
    assert steps_to_double(80) < 4 * steps_to_double(20)


def test_any_seed_and_parameter_survives_netcdf(tmp_path):
    def make(width, salt):
        return aupd(0.3 if width == "usual" else 0.1 * width)

    grid = cb.grid(make, width=["usual", 2], salt=[2**40])
    results = sweep(policies={"g": grid, "plain": aupd()}, seed=2**32 - 1, n_trials=2)
    assert results.width.values.tolist() == ["usual", "2", ""]
    assert operator.index(results.seed) == 2**32 - 1 and f"{results.seed}" == "4294967295"
    results.to_netcdf(tmp_path / "results.nc", engine="scipy")
    again = xr.load_dataset(tmp_path / "results.nc")
    xr.testing.assert_equal(again, results)
    assert again.seed == 2**32 - 1 and again.salt[0] == 2**40
