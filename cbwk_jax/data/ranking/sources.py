"""Reading a plain, gzipped or zipped ranking file in pieces; the pieces' types and their limits."""

from __future__ import annotations

import contextlib
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from tqdm import tqdm

MAX_FEATURE_INDEX = 65_535
MAX_LINE_LENGTH = 1_000_000
PIECE_LENGTH = 2**21
_DAMAGE = gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError


@dataclass(frozen=True)
class Piece:
    """Whole lines of the file `name`, from `first_line` on."""

    name: str
    first_line: int
    text: str


@dataclass(frozen=True)
class ParsedRows:
    """A parsed piece. `indices` and `values` list all entries, and `lengths` counts each row's."""

    name: str
    lines: np.ndarray
    labels: np.ndarray
    query_ids: np.ndarray | None
    lengths: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    n_missing: int


def _zip_members(archive: zipfile.ZipFile, path: Path) -> list[str]:
    """The first fold's train, vali and test, which hold every query once; or the only file."""
    names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX/" not in n]
    if len(names) == 1:
        return names
    fold = [
        [n for n in names if re.search(rf"(^|/)fold1/{part}\.txt$", n, re.IGNORECASE)]
        for part in ("train", "vali", "test")
    ]
    if any(len(found) != 1 for found in fold):
        raise ValueError(f"{path} must hold one file, or Fold1/train.txt, vali.txt and test.txt")
    return [found[0] for found in fold]


def _split(name: str, stream: Any) -> Iterator[Piece]:
    # Undecodable bytes are harmless in a comment, and elsewhere the parser names their line.
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace") as text:
        line = 1
        while piece := text.read(PIECE_LENGTH):
            piece += text.readline(MAX_LINE_LENGTH + 1)
            yield Piece(name, line, piece)
            line += piece.count("\n")


def pieces(path: Path, progress: bool) -> Iterator[Piece]:
    with contextlib.ExitStack() as stack:
        try:
            raw: IO[bytes] = stack.enter_context(path.open("rb"))
            streams: list[tuple[str, Any]] = [(str(path), raw)]
            size = path.stat().st_size
            if path.suffix.lower() == ".gz":
                streams = [(str(path), gzip.GzipFile(fileobj=raw))]
            elif path.suffix.lower() == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(raw))
                members = _zip_members(archive, path)
                streams = [(f"{path}/{name}", archive.open(name)) for name in members]
                size = sum(archive.getinfo(name).compress_size for name in members)
            options: Any = {"unit": "B", "unit_scale": True, "delay": 2, "disable": not progress}
            bar = stack.enter_context(tqdm(desc=path.name, total=size, **options))
            for name, stream in streams:
                before = raw.tell()
                for piece in _split(name, stream):
                    bar.update(max(raw.tell() - before, 0))
                    before = raw.tell()
                    yield piece
        except _DAMAGE as error:
            raise ValueError(f"{path} is damaged, or not what its name says: {error}") from None


def side_file(path: Path) -> Path | None:
    """LightGBM's `FILE.query`, which gives each query's number of rows."""
    side = path.with_name(path.name + ".query")
    return side if side.is_file() else None


def query_ends(side: Path) -> np.ndarray:
    """The row at which each query of a side file ends."""
    sizes = []
    for number, line in enumerate(side.read_text("utf-8-sig", "replace").splitlines(), 1):
        if re.fullmatch(r"\s*\d{1,9}\s*", line):
            sizes.append(int(line))
        elif line.strip():
            raise ValueError(f"{side}, line {number}: expected a number of rows, got {line[:40]!r}")
    return np.cumsum([0, *sizes])[1:]
