"""A sweep's folder: `experiment.json`, and one `.npz` for each finished range of trials."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cbwk_jax._files import PARTIAL, written_whole
from cbwk_jax.sweeps.fingerprint import differences

FORMAT = 2
MANIFEST = "experiment.json"
Batch = dict[str, np.ndarray]


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no sweep: it has no {MANIFEST}")
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format"]
        if version == 1:
            manifest["engines"] = dict.fromkeys(manifest["labels"]["policies"], "scan")
        if version in (1, FORMAT):
            keys = ("format", "n_trials", "engines", "labels", "experiment")
            return {key: manifest[key] for key in keys}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}); restore it from a copy") from None
    raise ValueError(f"{path} has storage format {version}; upgrade cbwk-jax, which reads {FORMAT}")


def stored_manifest(folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    """The stored manifest, or nothing. It refuses a folder that holds anything else."""
    if not (folder / MANIFEST).exists():
        if folder.exists() and any(not p.name.startswith(".") for p in folder.iterdir()):
            raise ValueError(f"out={str(folder)!r} holds other files; name a new or empty folder")
        return {}
    stored = read_manifest(folder)
    changes = differences(stored["experiment"], manifest["experiment"])
    if changes:
        more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
        raise ValueError(
            f"{folder} holds a different experiment: {'; '.join(changes[:3])}{more}. "
            "Name another folder"
        )
    return stored


@contextlib.contextmanager
def writing(folder: Path, manifest: dict[str, Any]) -> Iterator[None]:
    """Be the folder's one writer. The system frees the lock when the process dies."""
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise RuntimeError(f"another sweep is writing to {folder}; wait for it to end") from None
    with held:
        for name, engine in stored_manifest(folder, manifest).get("engines", {}).items():
            if manifest["engines"][name] != engine:
                raise ValueError(
                    f'{folder} played {name!r} with engine="{engine}", and rounding differs '
                    'between engines. Resume it with engine="auto", or name another folder'
                )
        for leftover in folder.glob(f".*{PARTIAL}"):
            leftover.unlink()
        yield


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    """An older format is replaced before a batch is added, so that older releases keep out."""
    stored = stored_manifest(folder, manifest)
    if stored.get("n_trials", 0) < manifest["n_trials"]:
        stored = manifest
    elif stored["format"] == FORMAT:
        return
    with written_whole(folder / MANIFEST) as file:
        file.write(json.dumps(stored | {"format": FORMAT}, indent=1).encode())


def write_batch(folder: Path, batch: Batch) -> None:
    start, stop = batch["trials"]
    with written_whole(folder / f"trials-{start:010}-{stop:010}.npz") as file:
        np.savez(file, allow_pickle=False, format=FORMAT, **batch)


def read_batches(folder: Path, manifest: dict[str, Any]) -> list[Batch]:
    """Every batch, in order, checked against its checksums, its name and the experiment."""
    batches: list[Batch] = []
    for path in sorted(folder.iterdir()):
        if not (named := re.fullmatch(r"trials-(\d{10})-(\d{10})\.npz", path.name)):
            continue
        try:
            with path.open("rb") as file, np.load(file) as stored:
                batch = dict(stored)
            if batch["trials"].tolist() != [int(named[1]), int(named[2])]:
                raise ValueError("it holds other trials than its name says")
            if batch["experiment"] != experiment_id(manifest):
                raise ValueError("it is from another experiment")
            if batches and batch["trials"][0] < batches[-1]["trials"][1]:
                raise ValueError("it overlaps the batch before it")
        except (ValueError, KeyError, EOFError, OSError, RuntimeError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"{path} is damaged ({error}); delete that file and run the sweep again, "
                "which plays only its trials"
            ) from None
        batches.append(batch)
    return batches


def experiment_id(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest["experiment"], sort_keys=True).encode()).hexdigest()
