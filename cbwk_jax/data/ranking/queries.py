"""Reading a learning-to-rank file into arrays of each query's first documents, and caching them."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from cbwk_jax.core import checks
from cbwk_jax.core.checks import MAX_TABLE_SIZE
from cbwk_jax.core.files import written_whole
from cbwk_jax.core.machine import cache_folder, usable_cores
from cbwk_jax.data.ranking import sources
from cbwk_jax.data.ranking.sources import MAX_FEATURE_INDEX, ParsedRows

_SMALLEST_CACHED = 2**24  # smaller files parse in about a second
_READER_VERSION = 1  # part of the cache's key; raise it when a file would read differently
_MOST_THREADS = 4


@dataclass(frozen=True)
class RankingData:
    """Q queries with A documents each: unscaled `features` `[Q, A, d]`, and `labels` `[Q, A]`.

    `query_ids` is `[Q]`. `n_dropped` counts the queries that were dropped for having too few
    documents.
    """

    features: np.ndarray
    labels: np.ndarray
    query_ids: np.ndarray
    n_dropped: int = 0


@dataclass
class _Gatherer:
    """Collects each query's first rows sparsely, so that the table's size can be checked first."""

    n_arms: int
    queries: dict[int, int] = field(default_factory=dict)
    sizes: collections.Counter[int] = field(default_factory=collections.Counter)
    kept: list[tuple[np.ndarray, ...]] = field(default_factory=list)
    n_kept: int = 0
    n_missing: int = 0
    lowest: int = 1
    highest: int = -1

    def add(self, rows: ParsedRows, query_ids: np.ndarray) -> None:
        places = []
        for query_id in query_ids.tolist():
            query = self.queries.setdefault(query_id, len(self.queries))
            places.append((query, self.sizes[query]))
            self.sizes[query] += 1
        queries, arms = np.array(places, np.int64).reshape(-1, 2).T
        keep = arms < self.n_arms
        entries = keep.repeat(rows.lengths)
        by_row = (x[keep] for x in (queries, arms, rows.labels, rows.lengths))
        self.kept.append((*by_row, rows.indices[entries], rows.values[entries]))
        self.n_kept += int(keep.sum())
        self.n_missing += rows.n_missing
        if len(rows.indices):
            self.lowest = min(self.lowest, int(rows.indices.min()))
            self.highest = max(self.highest, int(rows.indices.max()))
        self.check_size(rows.name, self.highest)

    def check_size(self, name: object, width: int) -> None:
        if self.n_kept * width > MAX_TABLE_SIZE:
            raise ValueError(
                f"{name}: {self.n_kept:,} documents with {width:,} features pass the limit "
                f"of {MAX_TABLE_SIZE:,} numbers in a table"
            )

    def arrays(self, path: Path, first_index: int | None, n_features: int | None) -> dict[str, Any]:
        if not self.sizes or self.highest < 0:
            raise ValueError(f"{path} holds no rows with features")
        full = np.array(list(self.sizes.values())) >= self.n_arms
        if not full.any():
            raise ValueError(
                f"{path}: no query has n_arms={self.n_arms} documents; "
                f"the longest has {max(self.sizes.values())}"
            )
        first = self.lowest if first_index is None else first_index
        width = n_features or self.highest + 1 - first
        if self.lowest < first or self.highest >= first + width:
            raise ValueError(
                f"{path} has feature indices from {self.lowest} to {self.highest}, which do not "
                f"fit first_index={first} and n_features={width}"
            )
        self.check_size(path, width)
        n = int(full.sum())
        # Short queries all land in one spare row, which is cut off.
        target = np.where(full, full.cumsum() - 1, n)
        features = np.zeros((n + 1, self.n_arms, width), np.float32)
        labels = np.zeros((n + 1, self.n_arms), np.float32)
        while self.kept:
            queries, arms, row_labels, lengths, indices, values = self.kept.pop()
            labels[target[queries], arms] = row_labels
            starts = (target[queries] * self.n_arms + arms) * width - first
            features.reshape(-1)[starts.repeat(lengths) + indices] = values
        return {
            "features": features[:n],
            "labels": labels[:n],
            "query_ids": np.array(list(self.queries), np.int64)[full],
            "n_dropped": len(full) - n,
            "n_missing": self.n_missing,
        }


def _parsed(path: Path, with_query_ids: bool, progress: bool) -> Iterator[ParsedRows]:
    """Yield the parsed pieces in order, while threads parse the next few."""
    from cbwk_jax.data.ranking.svmlight import parse  # Arrow is slow to import

    ahead: collections.deque[Future[ParsedRows]] = collections.deque()
    n_threads = min(usable_cores(), _MOST_THREADS)
    with ThreadPoolExecutor(n_threads) as threads:
        for piece in sources.pieces(path, progress):
            ahead.append(threads.submit(parse, piece, with_query_ids))
            if len(ahead) > n_threads:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def _gather(path: Path, side: Path | None, n_arms: int, progress: bool) -> _Gatherer:
    gatherer, n_rows, n_numbered = _Gatherer(n_arms), 0, 0
    ends = sources.query_ends(side) if side else np.zeros(0)
    for rows in _parsed(path, side is None, progress):
        ids = rows.query_ids
        if ids is None:
            ids = np.searchsorted(ends, n_rows + np.arange(len(rows.lines)), side="right")
            n_numbered += len(ids)
        n_rows += len(ids)
        if n_numbered not in (0, n_rows):
            raise ValueError(f"{rows.name}, line {rows.lines[0]}: only some rows have 'qid:ID'")
        gatherer.add(rows, ids)
    if n_numbered and n_rows != ends[-1:].sum():
        raise ValueError(f"{side} counts {ends[-1:].sum()} rows, but {path} has {n_rows}")
    return gatherer


def _cached(
    files: Sequence[Path], options: Any, folder: Path | None, parse: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """The result of `parse()`, cached under a hash of the files' bytes and the options."""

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


def read_ranking(
    path: str | os.PathLike[str],
    n_arms: int = 20,
    *,
    first_index: int | None = None,
    n_features: int | None = None,
    cache: bool | str | os.PathLike[str] = True,
    progress: bool = True,
) -> RankingData:
    """Read rows like `2 qid:7 1:0.5 2:3`, keeping each query's first `n_arms` documents.

    Queries keep their order of first appearance. Shorter ones are dropped, with a warning that
    counts them. A feature that is left out, `NULL` or `nan` is 0. A malformed row raises
    ValueError with the file's name and the line's number.

    Args:
        path: Plain text, `.gz`, or Microsoft's `.zip`. Rows without `qid:` take their queries
            from LightGBM's side file, `path + ".query"`, and those are numbered from 0.
        n_arms: Documents per query.
        first_index: 0 or 1. By default 0 if that index appears, and else 1.
        n_features: By default, up to the highest index that appears.
        cache: True keeps the result for a file of 16 MB or more in the user's cache folder,
            under a hash of its bytes. A path keeps it there, for a file of any size.
        progress: Whether a long read shows a bar.
    """
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"path {str(path)!r} is not a file")
    n_arms = checks.count("n_arms", n_arms)
    if first_index is not None:
        checks.count("first_index", first_index, at_least=0, at_most=1)
    if n_features is not None:
        checks.count("n_features", n_features, at_most=MAX_FEATURE_INDEX + 1)
    side = sources.side_file(file)

    def read() -> dict[str, Any]:
        return _gather(file, side, n_arms, progress).arrays(file, first_index, n_features)

    if cache is False or (cache is True and file.stat().st_size < _SMALLEST_CACHED):
        arrays = read()
    else:
        options = (_READER_VERSION, n_arms, first_index, n_features)
        folder = None if cache is True else Path(cache)
        arrays = _cached([file, side] if side else [file], options, folder, read)

    n_dropped, n_missing = int(arrays.pop("n_dropped")), int(arrays.pop("n_missing"))
    if n_dropped:
        warnings.warn(
            f"{file.name}: dropped {n_dropped} of {n_dropped + len(arrays['labels'])} queries "
            f"for having fewer than {n_arms} documents",
            stacklevel=2,
        )
    if n_missing:
        warnings.warn(f"{file.name}: read {n_missing} NULL or nan values as 0", stacklevel=2)
    return RankingData(n_dropped=n_dropped, **arrays)
