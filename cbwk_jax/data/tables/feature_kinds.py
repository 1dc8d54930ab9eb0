"""Reading one column as a feature: numbers, times, vectors or categories."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from cbwk_jax.core.outliers import fence, is_in_bulk
from cbwk_jax.data.tables import conversion
from cbwk_jax.data.tables.encoder import Coding

if TYPE_CHECKING:
    import pandas as pd

# Such as 1,5 or $20 or 30 %: a person reads it as a number, so it must not become a category.
_NEARLY_A_NUMBER = r"[\s$€£¥%(+−-]*[.,]?\d[\d\s.,'’]*(?:[eE][+-]?\d+)?[\s$€£¥%)]*"
_NUMBER = r"[+−-]?[.,]?\d[\d.,]*(?:e[+-]?\d+)?"
# Such as 12 ms or USD 3, but not 2nd. A few of these among other text are names, like 4o.
_WITH_A_UNIT = (
    rf"[$€£¥~]?{_NUMBER}\s*(?!(?:st|nd|rd|th)$)[a-zµμ°/²³]{{1,12}}\.?|(?:usd|eur|gbp)\s*{_NUMBER}"
)
_BARE_LIST = rf"{_NUMBER}(?:[\s;|]+{_NUMBER})+"
_ADVICE = "; if the column holds categories, list it under categories"
_ROUNDINGS = {4: 5e-7, 8: 1e-13}  # relative rounding errors, by the bytes of the float type
_MANY_CATEGORIES = 10


@dataclass(frozen=True)
class Feature:
    """`values` are `[cells, numbers]`, or for categories one code for each cell."""

    values: np.ndarray
    coding: Coding

    @property
    def width(self) -> int:
        return len(self.coding.levels) or self.values.shape[1]

    def encoded(self, cells: np.ndarray) -> tuple[np.ndarray, Coding]:
        """Encode these cells: an indicator for each category, or numbers scaled into [-1, 1].

        Outliers affect neither the centre nor the scale, and so fall outside that range.
        """
        if self.coding.levels:
            return self.values[cells] == np.arange(self.width), self.coding
        used, order = np.unique(cells, return_inverse=True)
        series = np.ascontiguousarray(self.values[used].T)
        inside = is_in_bulk(series.T).T
        centre = series.mean(axis=1, where=inside)
        centred = series - centre[:, None]
        reach = np.abs(centred).max(axis=1, where=inside, initial=0)
        reach = np.where(np.ptp(series, axis=1), reach, np.inf)
        coding = replace(self.coding, centre=centre, gain=1 / reach)
        return (centred.T / reach)[order.reshape(cells.shape)], coding

    def leading(self, n: int) -> Feature:
        """The first n principal components. A component that is only rounding error is 0."""
        if n >= self.width:
            return self
        lengths = np.linalg.norm(self.values - np.median(self.values, axis=0), axis=1)[:, None]
        inside = (lengths <= fence(lengths))[:, 0]
        origin = self.values[inside].mean(axis=0)
        centred = self.values - origin
        triangle = np.linalg.qr(centred[inside], mode="r")
        _, sizes, axes = np.linalg.svd(triangle, full_matrices=False)
        axes = axes[:n] * (sizes[:n] > 1e-6 * sizes[0])[:, None]
        signs = np.sign(
            axes[range(len(axes)), np.abs(axes).argmax(axis=1)]
        )  # LAPACK's are arbitrary
        axes = axes.T * signs
        return Feature(centred @ axes, replace(self.coding, origin=origin, axes=axes))


def _without_rounding(values: np.ndarray, n_bytes: int) -> np.ndarray:
    """Make a column constant if it varies only by rounding, unless it holds whole numbers."""
    is_flat = np.ptp(values, axis=0) <= _ROUNDINGS.get(n_bytes, 1e-13) * np.abs(values).max(axis=0)
    return np.where(is_flat & (values % 1 != 0).any(axis=0), values[0], values)


def warn_of_similar_names(column: pd.Series, what: str) -> None:
    """Warn of names like `Code` and `code.`, since only the user knows if they are the same."""
    names = conversion.labels(column).drop_duplicates()
    plain = names.str.normalize("NFKC").str.casefold().str.strip(" .")
    if plain.duplicated().any():
        similar = names[(plain == plain[plain.duplicated()].iloc[0]).to_numpy()]
        warnings.warn(
            f"column {column.name!r}, rows {similar.index[0]} and {similar.index[1]}: "
            f"{similar.iloc[0]!a} and {similar.iloc[1]!a} are spelled differently, "
            f"so they count as two {what}",
            stacklevel=2,
        )


def categories(column: pd.Series) -> Feature:
    texts = conversion.labels(column).to_numpy()
    levels, codes = np.unique(texts, return_inverse=True)
    warn_of_similar_names(column, "categories")
    return Feature(codes[:, None], Coding("category", levels=levels.tolist()))


def _numbers(column: pd.Series, kind: str = "number") -> Feature:
    n_bytes = getattr(column.dtype, "itemsize", 8)
    kind = {"M": "date", "m": "duration"}.get(column.dtype.kind, kind)
    coding = Coding(kind, unit=column.dt.unit if column.dtype.kind in "mM" else "s")
    return Feature(_without_rounding(conversion.finite(column, _ADVICE)[:, None], n_bytes), coding)


def read_feature(column: pd.Series, n_contexts: int) -> Feature:
    """Infer the column's kind. Text is read as categories only if no other kind fits."""
    if column.dtype.name == "category":
        return categories(column)
    if column.dtype.kind in "biufmM":
        return _numbers(column)
    if (vectors := conversion.as_vectors(column)) is not None:
        return Feature(_without_rounding(vectors, 8), Coding("vector"))
    if (seconds := conversion.in_seconds(column)) is not None:
        return _numbers(seconds, "duration")
    if (dates := conversion.as_dates(column)) is not None:
        found, day_first = _numbers(dates), conversion.is_day_first(column)
        return replace(found, coding=replace(found.coding, day_first=day_first))
    has_numbers = column.astype(str).drop_duplicates().str.fullmatch(_NEARLY_A_NUMBER).any()
    if has_numbers or conversion.is_mostly(column, f"{_WITH_A_UNIT}|{_BARE_LIST}"):
        return _numbers(column)
    found = categories(column)
    if found.width >= max(n_contexts, _MANY_CATEGORIES):
        warnings.warn(
            f"column {column.name!r} has other text in each context, such as "
            f"{str(column.iloc[0])[:40]!r}, so each becomes a category of its own. "
            "If that is meant, list it under categories",
            stacklevel=2,
        )
    return found
