"""A sweep's folder: a manifest, and one `.npz` for each finished range of trials."""

from __future__ import annotations

import contextlib
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from cbwk_jax.core.files import PARTIAL, written_whole
from cbwk_jax.core.lazy import xr
from cbwk_jax.migrations.sweeps import known_faults, upgraded_batch
from cbwk_jax.storage import lock
from cbwk_jax.sweeps import manifest
from cbwk_jax.sweeps.dataset import Batch, assemble, batch_shapes
from cbwk_jax.sweeps.manifest import Manifest

_UNPARSED = (ValueError, KeyError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error)


def _batch_files(folder: Path) -> dict[Path, list[int]]:
    """The batch files in order, each with the range of trials that its name states."""
    paths = sorted(folder.iterdir()) if folder.exists() else []
    names = {path: re.fullmatch(r"trials-(\d{10})-(\d{10})\.npz", path.name) for path in paths}
    return {path: [int(name[1]), int(name[2])] for path, name in names.items() if name}


def _damaged(path: Path, cause: object) -> ValueError:
    return ValueError(
        f"{path} is damaged ({cause}); delete that file. The other batches then load, and "
        "resuming the sweep plays only the missing trials"
    )


def _read_batch(path: Path, trials: list[int]) -> Batch:
    try:
        data = path.read_bytes()
    except OSError as error:  # an unreadable file need not be damaged
        raise OSError(error.errno, f"could not read {path}: {error.strerror}") from error
    try:
        with np.load(io.BytesIO(data)) as stored:
            batch = upgraded_batch(dict(stored))
        if missing := {"trials", "experiment", "made_by"} - {*batch}:
            raise ValueError(f"it lacks {missing.pop()}")
        if batch["trials"].tolist() != trials:
            raise ValueError("it holds other trials than its name says")
    except _UNPARSED as error:
        raise _damaged(path, error) from None
    return batch


def read_batches(folder: Path, stored: Manifest) -> list[Batch]:
    """Every batch, in order, checked against its checksums, its name and the manifest."""
    batches = {path: _read_batch(path, trials) for path, trials in _batch_files(folder).items()}
    own, end = stored["id"], 0
    if batches and all(batch["experiment"] != own for batch in batches.values()):
        raise manifest.damaged(folder, "no batch is from the experiment that it describes")
    for path, batch in batches.items():
        if batch["experiment"] != own:
            raise _damaged(path, "it is from another experiment")
        if batch["trials"][0] < end:
            raise _damaged(path, "it overlaps the batch before it")
        start, end = batch["trials"].tolist()
        for name, shape in batch_shapes(stored, end - start).items():
            if name not in batch:
                raise _damaged(path, f"it lacks {name}")
            if batch[name].shape != shape:
                raise manifest.damaged(folder, f"its labels do not fit {name} in {path.name}")
    return list(batches.values())


def load(folder: Path) -> tuple[xr.Dataset | None, int]:
    """The finished trials, if any, and how many were asked for."""
    stored = manifest.read(folder)
    done = read_batches(folder, stored)
    if faults := known_faults(stored, done):
        listed = "; ".join(faults)
        warnings.warn(f"an earlier release stored these results, and in it {listed}", stacklevel=3)
    return assemble(stored, done) if done else None, stored["n_trials"]


@contextlib.contextmanager
def writing(
    folder: Path, earlier: Manifest, n_batches: int, wanted: Manifest
) -> Iterator[Callable[[Batch], None]]:
    """Lock the folder and yield a function that stores a batch.

    The folder must still hold the manifest `earlier` and `n_batches` batches. The manifest is
    replaced before a batch is added, so that older releases refuse the folder.
    """

    def write(batch: Batch) -> None:
        check_lock()
        start, stop = batch["trials"]
        with written_whole(folder / f"trials-{start:010}-{stop:010}.npz") as file:
            np.savez(file, allow_pickle=False, format=manifest.FORMAT, **batch)

    with lock.locked(folder) as check_lock:
        if (manifest.earlier(folder), len(_batch_files(folder))) != (earlier, n_batches):
            raise lock.busy(folder)
        for leftover in folder.glob(f".*{PARTIAL}"):
            leftover.unlink()
        if wanted != earlier:
            manifest.write(folder, wanted)
        yield write
