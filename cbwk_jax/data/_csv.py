"""CSV as people save it: any separator, a title above the header, and decimal commas."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cbwk_jax.data._header import key, positions

if TYPE_CHECKING:
    import pandas as pd

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50
_COMMA_NUMBER = r"[+-]?\d*,\d+(?:[eE][+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


def _header(
    path: Path, text: str, wanted: Sequence[str], separators: str
) -> tuple[int, str, list[list[str]]]:
    """The row and separator under which most wanted names appear, and the first rows from there."""
    head, candidates = io.StringIO(text[: 2**16], newline="").readlines(), []
    for separator in separators:
        reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
        rows = list(itertools.islice(reader, 2 * _HEADER_WITHIN))
        candidates += [(i, separator, rows[i:]) for i in range(len(rows[:_HEADER_WITHIN]))]
    if not candidates:
        raise ValueError(f"{path} is empty")
    keys = set(map(key, wanted))
    return max(candidates, key=lambda c: (len(keys & set(map(key, c[2][0]))), len(c[2][0]), -c[0]))


def _decimal_mark(path: Path, cells: pd.Series, separator: str) -> str:
    """Refuse to guess where every marked number, like 1,234, could be a thousand or a fraction."""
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
) -> pd.DataFrame:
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
    if decimal == ".":
        return numbers
    return numbers.apply(lambda c: c.mask(c.str.fullmatch(_COMMA_NUMBER), c.str.replace(",", ".")))


def columns(
    path: Path, text: str, wanted: Sequence[str], optional: Sequence[str], separator: str | None
) -> tuple[pd.DataFrame, str]:
    """The wanted columns as text, with rows numbered as in a spreadsheet; and the separator."""
    import pandas as pd

    try:
        above, separator, (header, *rows) = _header(path, text, wanted, separator or _SEPARATORS)
        places = positions(path, header, wanted, optional)
        # Some programs end each row but the header with a separator. The first row shows it.
        first = next((row for row in rows if any(row)), header)
        frame = pd.read_csv(
            io.StringIO(text, newline=""),
            sep=separator,
            skiprows=above,
            names=range(max(len(header), len(first))),
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(f"{path} has a row that does not fit its header: {error}") from None
    frame = frame.set_axis(frame.index + above + 1).iloc[1:].fillna("")
    for row in frame.index[(frame.iloc[:, len(header) :] != "").any(axis=1)]:
        raise ValueError(f"{path}, line {row} has more cells than its header's {len(header)}")
    frame = frame.iloc[:, list(places.values())].set_axis(list(places), axis=1)
    frame = frame.apply(lambda column: column.str.strip())
    frame = frame[(frame != "").any(axis=1)]
    if frame.empty:
        raise ValueError(f"{path} has a header and no rows")
    return frame, separator
