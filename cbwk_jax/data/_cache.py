"""Parsed arrays, kept under a hash of the bytes they came from."""

from __future__ import annotations

import contextlib
import hashlib
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from cbwk_jax.core.files import written_whole
from cbwk_jax.core.machine import cache_folder

SMALLEST_CACHED = 2**24  # smaller files parse in about a second


def cached(
    files: Sequence[Path], options: Any, folder: Path | None, parse: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """`parse()`, or what it gave before for the same bytes and options."""

    def stamps() -> list[tuple[int, int]]:
        return [(s.st_size, s.st_mtime_ns) for s in map(Path.stat, files)]

    before, key = stamps(), xxhash.xxh3_128(repr(options).encode())
    for path in files:
        with path.open("rb") as file:
            key.update(hashlib.file_digest(file, xxhash.xxh3_128).digest())  # type: ignore[arg-type]
    entry = (folder or cache_folder()) / f"ranking-{key.hexdigest()}.npz"
    absent_or_damaged = contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile)
    with absent_or_damaged, entry.open("rb") as file, np.load(file) as stored:
        return dict(stored)

    arrays = parse()
    if stamps() != before:
        raise ValueError(f"{files[0]} changed while it was being read")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with written_whole(entry) as target:
            np.savez(target, **arrays)
    except OSError as error:
        warnings.warn(f"{files[0]} was read but not cached: {error}", stacklevel=3)
    return arrays
