"""Encoding a frame's columns as the features of each context and arm."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cbwk_jax.core.checks import MAX_TABLE_SIZE
from cbwk_jax.data.tables import conversion, feature_kinds
from cbwk_jax.data.tables.encoder import Encoder, arranged
from cbwk_jax.data.tables.feature_kinds import Feature
from cbwk_jax.data.tables.long_and_wide import Layout

if TYPE_CHECKING:
    import pandas as pd

MAX_ENCODED_FEATURES = 4096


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
        if name in categories:
            feature = feature_kinds.categories(column)
        else:
            feature = feature_kinds.read_feature(column, len(cells))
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
