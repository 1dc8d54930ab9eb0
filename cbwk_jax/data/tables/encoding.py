"""Encoding columns of numbers, times, vectors or categories as each context and arm's features."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cbwk_jax.core.checks import MAX_TABLE_SIZE
from cbwk_jax.core.lazy import pd
from cbwk_jax.core.outliers import fence, is_in_bulk
from cbwk_jax.data.tables import conversion
from cbwk_jax.data.tables.encoder import Coding, Encoder, arranged
from cbwk_jax.data.tables.long_and_wide import Layout

MAX_ENCODED_FEATURES = 4096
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
        signs = np.sign(axes[range(len(axes)), np.abs(axes).argmax(axis=1)])
        axes = axes.T * signs  # LAPACK's signs are arbitrary
        return Feature(centred @ axes, replace(self.coding, origin=origin, axes=axes))


def _without_rounding(values: np.ndarray, n_bytes: int) -> np.ndarray:
    """Make a column constant if it varies only by rounding, unless it holds whole numbers."""
    is_flat = np.ptp(values, axis=0) <= _ROUNDINGS.get(n_bytes, 1e-13) * np.abs(values).max(axis=0)
    return np.where(is_flat & (values % 1 != 0).any(axis=0), values[0], values)


def _categories(column: pd.Series) -> Feature:
    texts = conversion.labels(column).to_numpy()
    levels, codes = np.unique(texts, return_inverse=True)
    conversion.warn_of_similar_names(column, "categories")
    return Feature(codes[:, None], Coding("category", levels=levels.tolist()))


def _numbers(column: pd.Series, kind: str = "number") -> Feature:
    n_bytes = getattr(column.dtype, "itemsize", 8)
    kind = {"M": "date", "m": "duration"}.get(column.dtype.kind, kind)
    coding = Coding(kind, unit=column.dt.unit if column.dtype.kind in "mM" else "s")
    return Feature(_without_rounding(conversion.finite(column, _ADVICE)[:, None], n_bytes), coding)


def _read_feature(column: pd.Series, n_contexts: int) -> Feature:
    """Infer the column's kind. Text is read as categories only if no other kind fits."""
    if column.dtype.name == "category":
        return _categories(column)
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
    found = _categories(column)
    if found.width >= max(n_contexts, _MANY_CATEGORIES):
        warnings.warn(
            f"column {column.name!r} has other text in each context, such as "
            f"{str(column.iloc[0])[:40]!r}, so each becomes a category of its own. "
            "If that is meant, list it under categories",
            stacklevel=2,
        )
    return found


class _Placed(NamedTuple):
    """A feature, the index of its cell for each context and arm, and the cells' row labels."""

    feature: Feature
    cells: np.ndarray
    labels: Any


def _where_needed(
    column: pd.Series, cells: np.ndarray, available: np.ndarray
) -> tuple[pd.Series, np.ndarray]:
    """Replace the blank cells of unavailable arms with another arm's cell."""
    if available.all() or not (spare := conversion.is_blank(column)[cells] & ~available).any():
        return column, cells
    others = np.where(spare, -1, cells).max(axis=1, keepdims=True)
    cells = np.where(spare, np.where(others < 0, others.max(), others), cells)
    kept, places = np.unique(cells, return_inverse=True)
    return column.iloc[kept].infer_objects(), places.reshape(cells.shape)


def _read_features(
    layout: Layout,
    names: list[str],
    categories: list[str],
    components: int | None,
    available: np.ndarray,
) -> dict[str, _Placed]:
    found = {}
    for name in names:
        column, cells = _where_needed(*layout.cells(name), available)
        feature = _categories(column) if name in categories else _read_feature(column, len(cells))
        if components and feature.coding.kind == "vector":
            feature = feature.leading(components)
        found[name] = _Placed(feature, cells, column.index)
    if components and not any(x.feature.coding.kind == "vector" for x in found.values()):
        raise ValueError(f"components={components} needs a feature that holds vectors, in {names}")
    return found


def _varying(features: dict[str, _Placed]) -> str:
    """Describe where a feature first differs between the arms of a context, or return ""."""
    for name, (feature, cells, labels) in features.items():
        for own in cells.T[1:]:
            for x in np.flatnonzero((feature.values[own] != feature.values[cells[:, 0]]).any(1)):
                first, other = labels[cells[x, 0]], labels[own[x]]
                if first == other:
                    return f"column {name!r} differs within row {first}"
                return f"column {name!r} differs between rows {first} and {other}"
    return ""


def _is_too_large(n_rows: int, width: int) -> bool:
    return width > MAX_ENCODED_FEATURES or width * n_rows > MAX_TABLE_SIZE


def _is_shared(
    features: dict[str, _Placed], shape: tuple[int, ...], per_arm: bool, asked: bool | str | None
) -> bool:
    """Whether all arms share one vector in each context. Raise if the table would be too large."""
    widths = {name: placed.feature.width for name, placed in features.items()}
    d, (x, a) = sum(widths.values()), shape
    size = x * a, a * (1 + d) if per_arm else a + d
    if asked in (None, "prefer"):
        asked = per_arm and (bool(asked) or _is_too_large(*size)) and not _varying(features)
    elif asked and not per_arm:
        raise ValueError("shared_context=True gives each arm a model, and per_arm=False does not")
    elif asked and (varying := _varying(features)):
        raise ValueError(f"shared_context=True needs one vector for each context, but {varying}")
    if _is_too_large(*(size := (x, 1 + d) if asked else size)):
        raise ValueError(
            f"{size[0]:,} rows with {size[1]:,} encoded features, from {a} arms and "
            f"columns of widths {widths}, pass the limit of {MAX_ENCODED_FEATURES:,} features or "
            f"{MAX_TABLE_SIZE:,} numbers; drop a column, keep fewer components, or share features "
            "between arms"
        )
    return bool(asked)


def encode(
    layout: Layout,
    names: list[str],
    categories: list[str],
    components: int | None,
    available: np.ndarray,
    per_arm: bool,
    shared_context: bool | str | None,
) -> tuple[np.ndarray, Encoder]:
    """The features, `[X, d]` or `[X, A, d]`, and the `Encoder` for new contexts."""
    found = _read_features(layout, names, categories, components, available)
    is_shared = _is_shared(found, layout.rows.shape, per_arm, shared_context)
    x, a = len(layout.rows), 1 if is_shared else len(layout.arms)
    fitted = {name: own.feature.encoded(own.cells[:, :a]) for name, own in found.items()}
    columns = np.dstack([np.zeros((x, a, 0)), *(values for values, _ in fitted.values())])
    form = "shared" if is_shared else "blocks" if per_arm else "indicators"
    features, norm = arranged(columns, form)
    codings = {name: coding for name, (_, coding) in fitted.items()}
    decimal = layout.frame.attrs.get("decimal", ".")
    return features, Encoder(layout.arms, codings, form, norm, decimal)
