"""A study's folder: `study.json`, and a sweep's folder for each environment and horizon."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from cbwk_jax.core.files import written_whole
from cbwk_jax.core.lazy import xr
from cbwk_jax.sweeps import cells, manifest, sweep_folder
from cbwk_jax.sweeps.cells import Cell

FORMAT = 1
NAME = "study.json"
Index = dict[str, Any]


def cell_folder(folder: Path, cell: Cell) -> Path:
    """The hash keeps apart names that differ only in case or punctuation."""
    env, horizon = cell
    readable = re.sub("[^a-z0-9]+", "-", env.lower())[:40].strip("-")
    return folder / f"{readable or 'env'}-{hashlib.sha256(env.encode()).hexdigest()[:8]}-T{horizon}"


def budget_places(index: Index) -> dict[Cell, dict[str, int]]:
    """For each cell, the index of each named budget in the cell's sweep."""
    return {(cell["env"], cell["horizon"]): cell["budgets"] for cell in index.get("cells", [])}


def extended(earlier: Index, places: dict[Cell, dict[str, int]], n_trials: int) -> Index:
    before = {(cell["env"], cell["horizon"]): cell for cell in earlier.get("cells", [])}
    for (env, horizon), budgets in places.items():
        most = max(n_trials, before.get((env, horizon), {}).get("n_trials", 0))
        before[env, horizon] = {
            "env": env,
            "horizon": horizon,
            "budgets": budgets,
            "n_trials": most,
        }
    return {"format": FORMAT, "cells": list(before.values())}


def read(folder: Path) -> Index:
    path = folder / NAME
    try:
        index = json.loads(path.read_bytes())
        is_known, checksum = index["format"] <= FORMAT, index.pop("checksum", "")
    except (ValueError, KeyError, TypeError, AttributeError):
        index, is_known, checksum = {}, True, ""
    if not is_known:
        raise ValueError(
            f"{path} has storage format {index['format']}; upgrade cbwk-jax, which reads {FORMAT}"
        )
    if checksum != manifest.hashed(index):
        raise ValueError(f"{path} is damaged or was edited; restore it, and keep the subfolders")
    return index


def earlier(folder: Path) -> Index:
    """The stored index, or {} for a new or empty folder. Any other folder is refused."""
    return read(folder) if manifest.is_begun(folder, NAME) else {}


def write(folder: Path, index: Index) -> None:
    with written_whole(folder / NAME) as file:
        file.write(json.dumps(index | {"checksum": manifest.hashed(index)}, indent=1).encode())


def load(folder: Path) -> tuple[xr.Dataset | None, int]:
    """The finished trials, if any, and how many were asked for over all cells."""
    index = read(folder)
    places, n_wanted = budget_places(index), sum(cell["n_trials"] for cell in index["cells"])
    begun = (cell for cell in places if (cell_folder(folder, cell) / manifest.NAME).exists())
    found = {cell: sweep_folder.load(cell_folder(folder, cell))[0] for cell in begun}
    sweeps = {cell: sweep for cell, sweep in found.items() if sweep is not None}
    envs, horizons = list(dict.fromkeys(env for env, _ in places)), sorted({t for _, t in places})
    return cells.joined(sweeps, places, envs, horizons) if sweeps else None, n_wanted
