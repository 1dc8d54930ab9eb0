"""Applying a fitted encoding to one new row, and arranging encoded columns as arms' features."""

from __future__ import annotations

import functools
import json
import re
import reprlib
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from cbwk_jax.core.lazy import pd
from cbwk_jax.core.protocols.scaling import Scaling
from cbwk_jax.data.tables import conversion, headers
from cbwk_jax.data.tables.csv_files import COMMA_NUMBER
from cbwk_jax.data.tables.long_and_wide import ARM

_TRUTHS = {"true": 1, "false": 0}


def into_blocks(rows: np.ndarray, n_arms: int) -> np.ndarray:
    """`[X, A, Ad]` from `[X, A, d]` or `[X, 1, d]`: each arm's row in a block of its own."""
    blocks = np.eye(n_arms, dtype=np.float32)[..., None] * rows.astype(np.float32)[:, :, None]
    return blocks.reshape(len(rows), n_arms, -1)


def block_scaling(features: Any, a: int) -> Scaling:
    """The `Scaling` of features in which each of `a` arms has a block of its own."""
    blocks = np.asarray(features).reshape(len(features), a, a, -1)[:, range(a), range(a)]
    return Scaling.of(blocks, in_blocks=True)


def arranged(columns: np.ndarray, form: str, norm: float | None = None) -> tuple[np.ndarray, float]:
    """Features in the given `form` from encoded columns `[X, A, d]`, and the `norm` dividing them.

    The default norm is that of the longest row, with outliers counted as their column's centre.
    """
    x, a = columns.shape[:2]
    marks = np.tile(np.eye(a), (x, 1, 1)) if form == "indicators" else np.ones((x, a, 1))
    rows = np.concatenate([marks, columns], axis=2)
    norm = norm or float(np.linalg.norm(rows * (abs(rows) <= 1), axis=2).max())
    if form == "indicators":
        return rows / norm, norm
    blocks = into_blocks(rows / norm, a)
    return blocks[:, 0] if form == "shared" else blocks, norm


def _as_number(text: Any) -> float | None:
    try:
        return float(_TRUTHS.get(text.strip().casefold(), text) if isinstance(text, str) else text)
    except (TypeError, ValueError):
        return None


@dataclass(frozen=True)
class Coding:
    """How one column is encoded: an indicator for each of its `levels`, or (x − centre) · gain.

    x is a number, a date or duration in its `unit`, or (vector − origin) @ axes. `day_first` is
    None unless the column had dates like 25/03/2026.
    """

    kind: str
    levels: list[str] = field(default_factory=list)
    unit: str = "s"
    origin: Any = None
    axes: Any = None
    centre: Any = None
    gain: Any = None
    day_first: bool | None = None

    @functools.cached_property
    def _places(self) -> dict[Any, int]:
        """Each level's index, by text and by value, so that 3.0 finds "3" and True finds "true"."""
        numbers = {_as_number(level): i for i, level in enumerate(self.levels)}
        numbers.pop(None, None)
        return numbers | {conversion.spelling(level): i for i, level in enumerate(self.levels)}

    def _time(self, name: str, value: Any) -> float | None:
        column = pd.Series([value], name=name)
        if self.kind == "date":
            dates = conversion.as_dates(column, self.day_first)
            length = None if dates is None else dates[0] - pd.Timestamp(0, tz="UTC")
        else:
            seconds = conversion.in_seconds(column)
            length = None if seconds is None else pd.Timedelta(seconds=seconds[0])
        return None if length is None else length / pd.Timedelta(1, self.unit)

    def apply(self, name: str, value: Any) -> np.ndarray:
        if self.levels and value is not None and value == value:
            text = conversion.spelling(value)
            forms = text, conversion.spelling(text.strip()), _as_number(value)
            place = next((self._places[form] for form in forms if form in self._places), None)
            if place is None:
                warnings.warn(f"{name!r} has a new category, so no indicator is set", stacklevel=4)
            return np.arange(len(self.levels)) == place
        if self.kind == "vector":
            x = conversion.vector(value)
        else:
            is_time = self.kind in ("date", "duration")
            x = np.array([self._time(name, value) if is_time else _as_number(value)], float)
        n = 1 if self.levels else len(self.centre if self.axes is None else self.axes)
        if len(x) != n or not np.isfinite(x).all():
            wanted = f"{n} finite numbers" if self.kind == "vector" else f"a {self.kind}"
            raise ValueError(f"the row's {name!r} must be {wanted}, got {reprlib.repr(value)}")
        x = x if self.axes is None else (x - self.origin) @ self.axes
        return (x - self.centre) * self.gain


def _cell(row: Any, name: str) -> Any:
    """The row's cell of this name, ignoring case. A name like `usage.usd` reaches into dicts."""
    if name in row:
        return row[name]
    for key in (key for key in row.keys() if str(name).startswith(f"{key}.")):  # noqa: SIM118
        if isinstance(row[key], Mapping):
            return _cell(row[key], name.removeprefix(f"{key}."))
    alike = [key for key in row.keys() if headers.key(key) == headers.key(name)]  # noqa: SIM118
    if len(alike) == 1:
        return row[alike[0]]
    raise ValueError(f"the row lacks {name!r}; it has {reprlib.repr(list(row.keys()))}")


def _with_a_point(name: str, text: str) -> str:
    if "." in text:
        raise ValueError(f"the row's {name!r} is {text!r}, but the file's decimal mark was ','")
    return text.replace(",", ".") if re.fullmatch(COMMA_NUMBER, text) else text


@dataclass(frozen=True, repr=False)
class Encoder:
    """A function from one row to its features, encoded as the table's were.

    `form` is `"shared"`, `"blocks"` or `"indicators"`, and `decimal` is the file's decimal mark.
    """

    arms: list[str]
    codings: dict[str, Coding]
    form: str
    norm: float
    decimal: str = "."

    def _of_arm(self, row: Any, arm: str) -> np.ndarray:
        parts = [np.zeros(0)]
        for name, coding in self.codings.items():
            value = _cell(row, name.replace(ARM, arm) if isinstance(name, str) else name)
            if hasattr(value, "keys") and self.form != "shared":
                value = _cell({str(key): x for key, x in value.items()}, arm)
            if self.decimal == "," and coding.kind == "number" and isinstance(value, str):
                value = _with_a_point(name, value.strip())
            parts.append(coding.apply(name, value))
        return np.concatenate(parts)

    def __call__(self, row: Any) -> np.ndarray:
        if not hasattr(row, "keys"):
            raise TypeError(f"row must be a dict of columns and values, got {reprlib.repr(row)}")
        arms = self.arms[:1] if self.form == "shared" else self.arms
        columns = np.array([[self._of_arm(row, arm) for arm in arms]])
        return arranged(columns, self.form, self.norm)[0][0]

    def __repr__(self) -> str:
        return f"<encoder of {list(self.codings)} for the arms {self.arms}>"

    def as_json(self) -> str:
        fields = asdict(self)
        fields["codings"] = list(fields["codings"].items())
        return json.dumps(fields, default=np.ndarray.tolist)

    @staticmethod
    def from_json(text: str) -> Encoder:
        fields, codings = json.loads(text), {}
        for name, own in fields["codings"]:
            arrays = (key for key, x in own.items() if isinstance(x, list) and key != "levels")
            codings[name] = Coding(**(own | {key: np.array(own[key]) for key in arrays}))
        return Encoder(**(fields | {"codings": codings}))
