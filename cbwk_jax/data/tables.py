"""The named columns of a CSV or Parquet file, with rows numbered as a spreadsheet shows them."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50
_COMMA_NUMBER = r"[+-]?\d*,\d+(?:[eE][+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


def _key(name: Any) -> str:
    return str(name).strip().casefold()


def _positions(path: Path, header: Sequence[Any], wanted: Sequence[str]) -> list[int]:
    """Where each wanted column is: by its exact name, or else ignoring case and outer spaces."""
    places = []
    for name in wanted:
        found = [i for i, cell in enumerate(header) if cell == name]
        found = found or [i for i, cell in enumerate(header) if _key(cell) == _key(name)]
        if len(found) != 1:
            raise ValueError(
                f"{path} has {len(found)} columns named {name!r}, among {str(list(header))[:300]}; "
                "name columns with --context, --arm, --reward, --costs and --features"
            )
        places.append(found[0])
    return places


def _header(
    path: Path, wanted: Sequence[str], separators: str, encoding: str
) -> tuple[int, str, list[str]]:
    """The row, and the separator, under which most of the wanted names appear."""
    candidates = []
    for separator in separators:
        with path.open(encoding=encoding, newline="") as file:
            head = file.read(2**16).splitlines(keepends=True)
        rows = itertools.islice(
            csv.reader(head, delimiter=separator, skipinitialspace=True), _HEADER_WITHIN
        )
        candidates += [(i, separator, row) for i, row in enumerate(rows)]
    if not candidates:
        raise ValueError(f"{path} is empty")
    keys = set(map(_key, wanted))
    return max(candidates, key=lambda c: (len(keys & set(map(_key, c[2]))), len(c[2]), -c[0]))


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


def _with_decimal_points(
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


def read_columns(
    path: Path,
    names: Sequence[str],
    numbers: Sequence[str],
    *,
    separator: str | None,
    decimal: str | None,
    encoding: str,
) -> pd.DataFrame:
    """Columns of `names`, and of what may be `numbers`, under the names that were asked for."""
    import pandas as pd

    if not path.is_file():
        raise FileNotFoundError(f"FILE {str(path)!r} is not a file")
    wanted = list(dict.fromkeys([*names, *numbers]))
    if path.suffix.lower() in (".parquet", ".pq"):
        frame = pd.read_parquet(path)
        frame = frame.reset_index(drop=frame.index.names == [None], allow_duplicates=True)
        frame = frame.iloc[:, _positions(path, frame.columns, wanted)]
        return frame.set_axis(wanted, axis=1).set_axis(frame.index + 1)

    try:
        above, separator, header = _header(path, wanted, separator or _SEPARATORS, encoding)
        places = _positions(path, header, wanted)
        frame = pd.read_csv(
            path,
            sep=separator,
            encoding=encoding,
            skiprows=above,
            header=None,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (UnicodeError, LookupError):
        raise ValueError(
            f"{path} is not {encoding} text; set --encoding (such as cp1252 or utf-16), "
            "or save it as CSV UTF-8"
        ) from None
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(f"{path} has a row that does not fit its header: {error}") from None
    frame = (
        frame.iloc[1:, places].set_axis(wanted, axis=1).fillna("").apply(lambda c: c.str.strip())
    )
    frame = frame.set_axis(frame.index + above + 1)
    frame = frame[(frame != "").any(axis=1)]
    if frame.empty:
        raise ValueError(f"{path} has a header and no rows")
    numbers = list(dict.fromkeys(numbers))
    frame[numbers] = _with_decimal_points(path, frame[numbers], separator, decimal)
    return frame
