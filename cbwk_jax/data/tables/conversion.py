"""Converting a column's cells to numbers, dates or labels. Errors name the column and the row."""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from cbwk_jax.core.lazy import pd

_DURATION = r"-?\d+ days? \+?\d\d:\d\d:\d\d(?:\.\d+)?"  # as pandas writes one
_TIME = r"(?:,?[T ]+\d{1,2}:\d\d.*)?"
_MONTH = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)
_WEEKDAY = "(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?"
_YEAR_LAST = rf"(?:{_WEEKDAY}\W+)?(\d{{1,2}})[-/.](\d{{1,2}})[-/.](?:\d\d){{1,2}}{_TIME}"
_DAY_AND_MONTH = r"^(\D*)(\d{1,2})([-/.])(\d{1,2})([-/.]\d\d)"
# These patterns only distinguish dates from categories. pandas does the parsing.
_DATES = (
    rf"(?:{_WEEKDAY}\W+)?\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}{_TIME}",
    r"(?:19|20)\d\d-(?:0[1-9]|1[0-2])",
    rf"(?=.*\d)(?=.*(?<![a-z])(?:{_MONTH})(?![a-z]))"
    rf"(?:[\W\d]|(?:{_MONTH}|{_WEEKDAY}|st|nd|rd|th|at|of|[ap]m|z|utc|[a-z]{{0,3}}t)(?![a-z]))+",
    _YEAR_LAST,
)
_NEARLY_ALL = 0.95
_FIRST_NUMBER = r"\s*(?:np\.\w+\()?[+-]?\.?\d"
_VECTOR = rf"\[{_FIRST_NUMBER}.*\]|\({_FIRST_NUMBER}.*,.*\)|\{{{_FIRST_NUMBER}[^:]*\}}"


def refuse(column: pd.Series, bad: Any, fault: str) -> None:
    if bad.any():
        i = int(np.asarray(bad).argmax())
        cell = str(column.iloc[i])[:40]
        raise ValueError(
            f"column {column.name!r}, row {column.index[i]}: {fault.format(repr(cell))}"
        )


def flattened(frame: pd.DataFrame, wanted: Sequence[str]) -> pd.DataFrame:
    """The frame, plus columns like `arms.small.reward` for the fields of cells that are dicts."""
    parts, missing = [frame], [name for name in wanted if name not in frame.columns]
    for name, column in frame.items():
        if column.dtype.kind == "O" and any(str(w).startswith(f"{name}.") for w in missing):
            fields = pd.json_normalize([x if isinstance(x, dict) else {} for x in column])
            parts.append(fields.add_prefix(f"{name}.").set_axis(frame.index))
    return pd.concat(parts, axis=1) if len(parts) > 1 else frame


def holding(what: str, frame: pd.DataFrame, wanted: Sequence[str]) -> pd.DataFrame:
    """The `flattened` frame, after checking that it has each wanted column exactly once."""
    frame, asked = flattened(frame, wanted), {spelling(name): name for name in wanted}
    if not set(wanted) <= set(frame.columns):
        frame = frame.rename(columns=lambda name: asked.get(spelling(name), name))
    for name in wanted:
        if (n := list(frame.columns).count(name)) != 1:
            raise ValueError(f"{what} has {n} columns named {name!r}; it has {list(frame.columns)}")
    return frame


def spelling(name: Any) -> str:
    """A canonical form that undoes what programs change: accents are composed, and 1.0 is 1."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", str(name)))


def labels(column: pd.Series) -> pd.Series:
    """The cells as text. Cells that have the same `spelling` get the same text."""
    texts, found = filled(column).astype(str), dict[str, str]()
    names = sorted(texts.unique(), key=len)
    return texts.map({name: found.setdefault(spelling(name), name) for name in names})


def arm_names(column: pd.Series) -> pd.Series:
    """The column's `labels`. Having 1.1 and 1.10 is an error: they may be one arm or two."""
    names = labels(column)
    twins = {re.sub(r"^(-?\d+\.\d+?)0+$", r"\1", name): name for name in names.unique()}
    fault = "{} is also written with other zeros; if those are two arms, rename one"
    refuse(column, ~names.isin(twins.values()), fault)
    return names


def warn_of_similar_names(column: pd.Series, what: str) -> None:
    """Warn of names like `Code` and `code.`, since only the user knows if they are the same."""
    names = labels(column).drop_duplicates()
    plain = names.str.normalize("NFKC").str.casefold().str.strip(" .")
    if plain.duplicated().any():
        similar = names[(plain == plain[plain.duplicated()].iloc[0]).to_numpy()]
        warnings.warn(
            f"column {column.name!r}, rows {similar.index[0]} and {similar.index[1]}: "
            f"{similar.iloc[0]!a} and {similar.iloc[1]!a} are spelled differently, "
            f"so they count as two {what}",
            stacklevel=2,
        )


def is_blank(column: pd.Series) -> np.ndarray:
    return (column.isna() | (column.astype(str).str.strip() == "")).to_numpy(bool)


def filled(column: pd.Series, advice: str = "") -> pd.Series:
    refuse(column, is_blank(column), "the cell is empty" + advice)
    return column


def is_mostly(column: pd.Series, pattern: str) -> bool:
    """Whether over half of the column's distinct texts match the pattern."""
    form, texts = re.compile(pattern, re.DOTALL | re.IGNORECASE), column.dropna().astype(str)
    matches = [bool(form.fullmatch(text.strip())) for text in texts.unique()]
    return 2 * sum(matches) > len(matches)


def finite(column: pd.Series, advice: str = "") -> np.ndarray:
    values = pd.to_numeric(filled(column), errors="coerce").to_numpy(float, na_value=np.nan)
    refuse(column, ~(np.abs(values) < 3e38), "{} is not a finite number" + advice)
    return values


def in_seconds(column: pd.Series) -> pd.Series | None:
    """The column in seconds if it holds durations, as values or as text; otherwise None."""
    is_held = pd.api.types.infer_dtype(column) == "timedelta" or column.dtype.kind == "m"
    if not is_held and not (column.dtype.kind in "OU" and is_mostly(column.head(99), _DURATION)):
        return None
    durations = pd.to_timedelta(filled(column), errors="coerce")
    refuse(column, durations.isna(), "{} is not a duration")
    return durations / pd.Timedelta(seconds=1)


def outcomes(column: pd.Series) -> np.ndarray:
    """The column as numbers. True and False become 1 and 0, and durations become seconds."""
    if (seconds := in_seconds(column)) is not None:
        return finite(seconds)
    if column.dtype.kind == "M":
        refuse(column, column.notna(), "{} is a date, not an amount")
    if column.dtype.kind in "OU":
        truths = column.astype(str).str.strip().str.casefold().map({"true": 1, "false": 0})
        column = column.astype(object).mask(truths.notna(), truths) if truths.count() else column
    return finite(column)


def typed(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert a CSV file's text columns to numbers or booleans. Other frames are unchanged."""

    def own(column: pd.Series) -> pd.Series:
        cells = column.mask(column == "")
        truths = cells.str.casefold().map({"true": True, "false": False})
        texts = cells.str.replace(frame.attrs["decimal"], ".")
        for values in (truths, pd.to_numeric(texts, errors="coerce")):
            if values.count() == cells.count():
                return values
            if values.count() >= _NEARLY_ALL * cells.count():  # a stray word stays text
                return values.astype(object).fillna(cells.astype(object))
        return cells

    if "decimal" not in frame.attrs:
        return frame
    return pd.DataFrame({name: own(column) for name, column in frame.items()}, frame.index)


def is_day_first(column: pd.Series) -> bool | None:
    """Whether dates like 25/03/2026 have the day first; None if the column has no such dates."""
    texts = column.astype(str).str.strip()
    parts = texts.str.extract(f"^{_YEAR_LAST}$", re.IGNORECASE).astype(float)
    day_first, month_first = ((parts[i] > 12).any() for i in range(2))
    if day_first == month_first:
        fault = "{} could have its day or its month first; write dates like 2026-03-02"
        refuse(column, parts[0].notna(), fault)
    return bool(day_first) if day_first or month_first else None


def as_dates(column: pd.Series, day_first: bool | None = None) -> pd.Series | None:
    """The column as dates if it holds them, as text or as objects; otherwise None."""
    if not is_mostly(column, "|".join(_DATES)):
        return None
    texts = filled(column).astype(str).str.strip()
    is_partial = texts.str.fullmatch(r"\D*\d{1,2}\D*")
    refuse(column, is_partial, "{} could hold a day or a year; write dates like 2026-03-02")
    if is_day_first(column) if day_first is None else day_first:
        # pandas would also swap the day and the month of a date that begins with its year.
        texts = texts.str.replace(_DAY_AND_MONTH, r"\1\4\3\2\5", regex=True)
    dates = pd.to_datetime(texts, errors="coerce", utc=True, format="mixed")
    refuse(column, dates.isna(), "{} is not a date, as most of the column is")
    return dates


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple | np.ndarray)


def vector(cell: Any) -> np.ndarray:
    """The cell as an array, which is empty if the cell is not a list of numbers."""
    if isinstance(cell, str) and re.fullmatch(_VECTOR, cell.strip(), re.DOTALL):
        inside = re.sub(r"np\.\w+\((.*?)\)", r"\1", cell.strip()[1:-1])
        cell = inside.split(";" if ";" in inside else "," if "," in inside else None)
    try:
        return np.array(cell, float).ravel() if _is_list(cell) else np.zeros(0)
    except (ValueError, TypeError):
        return np.zeros(0)


def as_vectors(column: pd.Series) -> np.ndarray | None:
    """`[rows, length]` if the column holds lists of numbers, or their text; otherwise None."""
    some = column.dropna().head(99)
    if not (any(_is_list(x) and len(vector(x)) for x in some) or is_mostly(some, _VECTOR)):
        return None
    vectors = list(map(vector, column))
    lengths = np.array(list(map(len, vectors)))
    refuse(column, lengths == 0, "{} is not a whole list of numbers")
    usual = np.bincount(lengths).argmax()
    refuse(column, lengths != usual, f"{{}} does not have {usual} numbers, as most rows do")
    values = np.stack(vectors)
    refuse(column, ~(np.abs(values) < 3e38).all(axis=1), "{} holds a number that is not finite")
    return values
