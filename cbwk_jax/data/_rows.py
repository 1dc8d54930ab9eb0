"""Pieces of a ranking file, before and after parsing, and their limits."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

MAX_FEATURE_INDEX = 65_535
MAX_LINE_LENGTH = 1_000_000


@dataclass(frozen=True)
class Piece:
    """Whole lines of the file `name`, from `first_line` on."""

    name: str
    first_line: int
    text: str


@dataclass(frozen=True)
class Rows:
    """`indices` and `values` run over all entries; `lengths` says how many each row has."""

    name: str
    lines: np.ndarray
    labels: np.ndarray
    query_ids: np.ndarray | None
    lengths: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    n_missing: int
