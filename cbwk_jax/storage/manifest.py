"""`experiment.json`: its formats, and the checks that it is as it was written."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from cbwk_jax.core.files import written_whole
from cbwk_jax.core.labels import variant_name
from cbwk_jax.engine.results import curve_rounds
from cbwk_jax.storage.identity import are_equal, describe

FORMAT = 3
NAME = "experiment.json"
Manifest = dict[str, Any]
_KEYS = ("format", "n_trials", "engines", "labels", "experiment", "programs", "code")


def hashed(contents: Any) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def experiment_id(manifest: Manifest) -> str:
    return hashed(manifest["experiment"])


def _checksum(manifest: Manifest) -> str:
    """The note labels no number, so its owner may reword it."""
    return hashed(manifest | {"labels": manifest["labels"] | {"note": ""}})


def damaged(folder: Path, cause: str) -> ValueError:
    return ValueError(
        f"{folder / NAME} is damaged or was edited ({cause}); restore it, and keep the batches"
    )


def _check_labels(manifest: Manifest) -> None:
    """The labels repeat parts of the experiment, whose hash is in every batch."""
    labels, experiment = manifest["labels"], manifest["experiment"]
    names = list(map(variant_name, labels["families"], labels["parameters"]))
    repeated = {
        "budgets": np.array(labels["budgets"], experiment["precision"].strip("'")),
        "horizon": labels["horizon"],
        "policy names": ", ".join(names),
    }
    agrees = {key: are_equal(experiment[key], value) for key, value in describe("", repeated)}
    for field, key in [("arm_names", "arms"), ("resource_names", "resources")]:
        agrees[key] = all(  # NumPy's strings are described without quotes
            experiment.get(f"env.spec.{field}[{i}]") in (None, repr(x), str(x).replace("'", ""))
            for i, x in enumerate(labels[key])
        )
    agrees |= {
        "policies": labels["policies"] == names,
        "rounds": labels["rounds"] == curve_rounds(labels["horizon"]).tolist(),
        "engines": {manifest["engines"][name] for name in names} <= {"kernel", "scan"},
        "note": isinstance(labels["note"], str),
        "n_trials": isinstance(manifest["n_trials"], int),
    }
    for key in (key for key in agrees if not agrees[key]):
        raise ValueError(f"its entry for {key} does not fit the experiment")
    if missing := {"seed", "stop", "random_stream", "regret"} - {*experiment}:
        raise KeyError(missing.pop())


def _migrated(stored: Manifest) -> Manifest:
    if stored["format"] == 1:
        stored["engines"] = dict.fromkeys(stored["labels"]["policies"], "scan")
    if stored["format"] < 3:
        stored |= {"programs": {}, "code": {}}
    manifest = {key: stored[key] for key in _KEYS}
    _check_labels(manifest)
    if stored["format"] >= 3 and stored["checksum"] != _checksum(manifest):
        raise ValueError("it fails its checksum")
    return manifest


def read(folder: Path) -> Manifest:
    """Any format, with the entries of the newest."""
    path = folder / NAME
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no sweep: it has no {NAME}")
    try:
        stored = json.loads(path.read_bytes())
        if 1 <= stored["format"] <= FORMAT:
            return _migrated(stored)
    except KeyError as error:
        raise damaged(folder, f"it lacks the entry {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise damaged(folder, str(error)) from None
    raise ValueError(
        f"{path} has storage format {stored['format']}; upgrade cbwk-jax, which reads {FORMAT}"
    )


def refuse_other_files(folder: Path) -> None:
    if folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise ValueError(f"out={str(folder)!r} holds other files; name a new or empty folder")


def earlier(folder: Path) -> Manifest:
    """The stored manifest, or nothing. It refuses a folder that holds anything else."""
    if (folder / NAME).exists():
        return read(folder)
    refuse_other_files(folder)
    return {}


def extended(earlier: Manifest, wanted: Manifest) -> Manifest:
    """Asking for no more trials than before changes neither their number nor the note."""
    if earlier and earlier["n_trials"] >= wanted["n_trials"]:
        return wanted | {key: earlier[key] for key in ("n_trials", "labels")}
    return wanted


def write(folder: Path, manifest: Manifest) -> None:
    with written_whole(folder / NAME) as file:
        file.write(json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1).encode())
