"""A sweep's `experiment.json`. Every batch repeats its `id`, which an upgrade never changes."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

from cbwk_jax.core.files import written_whole
from cbwk_jax.migrations.sweeps import upgraded_manifest

FORMAT = 6
NAME = "experiment.json"
Manifest = dict[str, Any]
_KEYS = ("format", "n_trials", "engines", "labels", "experiment", "id", "programs", "build")


def hashed(contents: Any) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def _checksum(manifest: Manifest) -> str:
    """The checksum leaves out the note, so that the user may reword it."""
    return hashed(manifest | {"labels": manifest["labels"] | {"note": ""}})


def damaged(folder: Path, cause: str) -> ValueError:
    return ValueError(
        f"{folder / NAME} is damaged or was edited ({cause}); restore it, and keep the batches"
    )


def _checked(stored: Manifest) -> Manifest:
    checksum = stored.pop("checksum") if stored["format"] >= 3 else None
    manifest = stored if stored["format"] >= 4 else upgraded_manifest(stored, hashed)
    if not isinstance(manifest["labels"]["note"], str):
        raise ValueError("its note is no text")
    if checksum not in (None, _checksum(stored)):
        raise ValueError("it fails its checksum")
    return {key: manifest[key] for key in _KEYS}


def read(folder: Path) -> Manifest:
    """Read a manifest of any format, and give it the entries of the newest."""
    path = folder / NAME
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no sweep: it has no {NAME}")
    try:
        stored = json.loads(path.read_bytes())
        if 1 <= stored["format"] <= FORMAT:
            return _checked(stored)
    except KeyError as error:
        raise damaged(folder, f"it lacks the entry {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise damaged(folder, str(error)) from None
    raise ValueError(
        f"{path} has storage format {stored['format']}; upgrade cbwk-jax, which reads {FORMAT}"
    )


def is_begun(folder: Path, name: str) -> bool:
    """Whether the folder has this index file. If not, it must be new or empty."""
    if (folder / name).exists():
        return True
    if folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise ValueError(f"out={str(folder)!r} holds other files; name a new or empty folder")
    return False


def earlier(folder: Path) -> Manifest:
    """The stored manifest, or {} for a new or empty folder. Any other folder is refused."""
    return read(folder) if is_begun(folder, NAME) else {}


def extended(earlier: Manifest, wanted: Manifest) -> Manifest:
    """The manifest to store. The number of trials and the note change only if trials are added."""
    if earlier and earlier["n_trials"] >= wanted["n_trials"]:
        return wanted | {key: earlier[key] for key in ("n_trials", "labels")}
    return wanted


def write(folder: Path, manifest: Manifest) -> None:
    with written_whole(folder / NAME) as file:
        file.write(json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1).encode())
