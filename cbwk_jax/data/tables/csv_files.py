"""Reading CSV files with any separator, a title above the header, or decimal commas."""

from __future__ import annotations

import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cbwk_jax.core.lazy import pd
from cbwk_jax.data.tables.headers import key, positions

_SEPARATORS = ",;\t|"
_HEADER_WITHIN, _HEADER_LINES = 50, 200
COMMA_NUMBER = r"[+-]?\d*,\d+(?:[eE][+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


class _Start(NamedTuple):
    """The separator, and the numbers of rows and of lines before the header."""

    separator: str
    row: int
    line: int


def _header(path: Path, lines: list[str], wanted: Sequence[str], separators: str) -> _Start:
    """Find the header: the row and the separator that yield the most wanted names."""
    keys, candidates = set(map(key, wanted)), []
    for separator in separators:
        reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
        for i, row in enumerate(itertools.islice(reader, _HEADER_WITHIN)):
            merit = len(keys & set(map(key, row))), len(row), -i
            candidates.append((merit, _Start(separator, i, line)))
            line = reader.line_num
    if not candidates:
        raise ValueError(f"{path} is empty")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _are_whole_rows(lines: list[str], separator: str, width: int) -> bool:
    """Whether the lines of one quoted cell look like rows that two stray quotes have joined.

    Such lines have the header's width, and have numbers in the same columns as the first line.
    """
    first, *others = rows = [text.split(separator) for text in lines if text.strip()]

    def kind(cell: str) -> tuple[bool, bool]:
        number = re.fullmatch(r"[+-]?[\d.,]+(e[+-]?\d+)?", cell.strip().strip('"'), re.I)
        return cell.startswith(" "), bool(number)

    def is_whole(cell: str) -> bool:
        return bool(cell.strip()) and not cell.count('"') % 2

    def is_like_the_first(cells: list[str]) -> bool:
        pairs = zip(first, cells, strict=False)
        return all(kind(a) == kind(b) for a, b in pairs if is_whole(a) and is_whole(b))

    has_its_width = width > 2 and {*map(len, rows)} <= {width, width + 1}
    return has_its_width and any(map(is_like_the_first, others))


def _rows(path: Path, lines: list[str], start: _Start) -> Iterator[tuple[int, int, Sequence[str]]]:
    """Yield the number, first line and cells of each row from the header on, skipping blanks."""
    separator, line, width = start.separator, start.line, 0
    reader = csv.reader(lines[line:], delimiter=separator, skipinitialspace=True, strict=True)
    advice = "A cell that starts with a quote must end with one, and double any inside it"
    try:
        for number, row in enumerate(reader, start.row + 1):
            end, width = start.line + reader.line_num, width or len(row)
            if end > line + 1 and _are_whole_rows(lines[line:end], separator, width):
                raise csv.Error(f"it runs to line {end}, over lines that look like whole rows")
            if "".join(row).strip():
                yield number, line + 1, tuple(row)  # the garbage collector skips tuples of text
            line = end
    except csv.Error as error:
        raise ValueError(f"{path}, line {line + 1} has a stray quote ({error}). {advice}") from None


def _decimal_mark(path: Path, cells: pd.Series, separator: str) -> str:
    """The file's decimal mark. Raise if it is ambiguous, as when all numbers look like 1,234."""
    marked = cells[cells.str.fullmatch(r"[+-]?\d*[.,]\d+(?:[eE][+-]?\d+)?")]
    telling = marked[~marked.str.fullmatch(_GROUPED)]
    if len(telling):
        return "," if 2 * telling.str.contains(",").sum() > len(telling) else "."
    if len(marked) and (separator == ";" or marked.str.contains(",").any()):
        row, column = marked.index[0]
        raise ValueError(
            f"{path}, column {column!r}, row {row}: {marked.iloc[0]!r} could hold a decimal "
            "mark or a thousands separator; pass --decimal with the file's decimal mark"
        )
    return "."


def with_decimal_points(
    path: Path, numbers: pd.DataFrame, separator: str, decimal: str | None
) -> tuple[pd.DataFrame, str]:
    """The cells with points as their decimal mark, and the mark that the file used."""
    cells = numbers.stack()
    decimal = decimal or _decimal_mark(path, cells, separator)
    other = "," if decimal == "." else "."
    stray = cells[
        cells.str.fullmatch(r"[+-]?[\d.,]*\d(?:[eE][+-]?\d+)?")
        & cells.str.contains(other, regex=False)
    ]
    if len(stray):
        row, column = stray.index[0]
        raise ValueError(
            f"{path}, column {column!r}, row {row}: {stray.iloc[0]!r} has {other!r}, but the "
            f"decimal mark is {decimal!r}; remove thousands separators, or set --decimal"
        )
    if decimal == ",":
        numbers = numbers.apply(
            lambda c: c.mask(c.str.fullmatch(COMMA_NUMBER), c.str.replace(",", "."))
        )
    return numbers, decimal


def columns(
    path: Path,
    text: str,
    wanted: Sequence[str],
    optional: Sequence[str],
    separator: str | None,
    keep_others: bool,
) -> tuple[pd.DataFrame, str]:
    """The wanted columns as text, with rows numbered as in a spreadsheet; and the separator."""
    lines = io.StringIO(text, newline="").readlines()
    limit = csv.field_size_limit(2**31 - 1)  # a cell may hold a long prompt
    try:
        start = _header(path, lines[:_HEADER_LINES], wanted, separator or _SEPARATORS)
        rows = list(_rows(path, lines, start))
    finally:
        csv.field_size_limit(limit)
    header = rows.pop(0)[2] if rows else []
    places = positions(path, header, wanted, optional, keep_others)
    if not rows:
        raise ValueError(f"{path} has a header and no rows")
    # Some programs end the header, or every other row, with a separator.
    n_named = max(i for i, name in enumerate(header, 1) if name.strip())
    usual = statistics.mode(len(row) for *_, row in rows)
    for _, line, row in rows:
        if any(row[len(header) :]):
            raise ValueError(f"{path}, line {line} has more cells than its header's {len(header)}")
    for _, line, row in rows:
        if len(row) < (n := max(n_named, usual)):
            raise ValueError(f"{path}, line {line} has only {len(row)} of {n} cells")
    cells = {name: [row[i].strip() for *_, row in rows] for name, i in places.items()}
    frame = pd.DataFrame(cells, [number for number, *_ in rows], dtype=str)
    return frame[(frame.filter(wanted) != "").any(axis=1)], start.separator
