"""A `table` from a data frame."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cbwk_jax import _checks
from cbwk_jax._checks import MAX_TABLE_SIZE
from cbwk_jax.envs import _columns, _features, _layouts
from cbwk_jax.envs._features import Feature
from cbwk_jax.envs._layouts import Layout, Prices
from cbwk_jax.envs._pool import block_per_arm, in_blocks
from cbwk_jax.envs._table import table
from cbwk_jax.types import Environment

if TYPE_CHECKING:
    import pandas as pd

MAX_ENCODED_FEATURES = 4096


class _Placed(NamedTuple):
    """A feature, its place for each context and arm, and its rows' labels."""

    feature: Feature
    cells: np.ndarray
    labels: Any


def _where_needed(
    column: pd.Series, cells: np.ndarray, available: np.ndarray
) -> tuple[pd.Series, np.ndarray]:
    """Without the blanks of arms that are not available, for which another arm's cell stands."""
    if available.all() or not (spare := _columns.is_blank(column)[cells] & ~available).any():
        return column, cells
    others = np.where(spare, -1, cells).max(axis=1, keepdims=True)
    cells = np.where(spare, np.where(others < 0, others.max(), others), cells)
    kept, places = np.unique(cells, return_inverse=True)
    return column.iloc[kept].infer_objects(), places.reshape(cells.shape)


def _weights(layout: Layout, name: str) -> np.ndarray:
    column, cells = layout.cells(name)
    values = _columns.finite(column)[cells]
    differs = np.isin(np.arange(len(column)), cells[values != values[:, :1]])
    _columns.refuse(column, differs, "{} differs from the weight in its context's other rows")
    return values[:, 0]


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
            feature = _features.categories(column)
        else:
            feature = _features.read_feature(column, len(cells))
        if components and feature.is_vector:
            feature = feature.leading(components)
        found[name] = _Placed(feature, cells, column.index)
    if components and not any(placed.feature.is_vector for placed in found.values()):
        raise ValueError(f"components={components} needs a feature that holds vectors, in {names}")
    return found


def _varying(features: dict[str, _Placed]) -> str:
    """Where a feature first differs between the arms of a context, in words, if anywhere."""
    for name, (feature, cells, labels) in features.items():
        for own in cells.T[1:]:
            for x in np.flatnonzero((feature.values[own] != feature.values[cells[:, 0]]).any(1)):
                first, other = labels[cells[x, 0]], labels[own[x]]
                where = (
                    f"within row {first}" if first == other else f"between rows {first} and {other}"
                )
                return f"column {name!r} differs {where}"
    return ""


def _is_too_large(n_rows: int, width: int) -> bool:
    return width > MAX_ENCODED_FEATURES or width * n_rows > MAX_TABLE_SIZE


def _is_shared(
    features: dict[str, _Placed], shape: tuple[int, ...], per_arm: bool, asked: bool | str | None
) -> bool:
    """Whether the arms get one vector for each context. It refuses a table past the limits."""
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


def _encoded(
    features: dict[str, _Placed], shape: tuple[int, ...], per_arm: bool, is_shared: bool
) -> np.ndarray:
    x, a = shape[0], 1 if is_shared else shape[1]
    columns = [feature.encoded(cells[:, :a]) for feature, cells, _ in features.values()]
    encoded = np.dstack([np.zeros((x, a, 0)), *columns])
    if per_arm:
        return block_per_arm(encoded, 1)[:, 0] if is_shared else block_per_arm(encoded, a)
    encoded = np.dstack([np.tile(np.eye(a), (x, 1, 1)), encoded])
    return encoded / np.linalg.norm(encoded, axis=2).max()


def _listed(given: Any) -> list[Any]:
    is_one = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
    return [] if given is None else [given] if is_one else list(given)


def from_frame(
    frame: pd.DataFrame,
    *,
    context: str | Sequence[str] | None = "context",
    arm: str = "arm",
    arms: Sequence[str] | None = None,
    reward: str | None = None,
    costs: str | Prices | Sequence[str | Prices] | None = None,
    features: str | Sequence[str] = (),
    categories: str | Sequence[str] = (),
    components: int | None = None,
    per_arm: bool = True,
    shared_context: bool | str | None = None,
    blanks: str = "refused",
    **options: Any,
) -> Environment:
    """A `table` from a frame with a row for every context and arm, or with a column for each arm.

    Numbers, dates and vectors are centred and scaled, and other text is encoded with one indicator
    per category. Outcomes may be True and False, or durations, which count in seconds. A name like
    `usage.usd` reaches into cells that are dicts. Errors name rows by the frame's index.

    Args:
        frame: A pandas data frame.
        context: The column, or columns, that say which context a row belongs to. With None, each
            arm's nth row is the nth context. With `arms` every row is one, and none need be named.
        arm: The column of arms' names.
        arms: The arms' names, where each has its own columns. `{arm}` in the name of a column then
            stands for each of them.
        reward: The column of rewards: by default `reward`, or with `arms`, `{arm}`.
        costs: For each resource a column, or a dict with each arm's price. By default `cost`, or
            with `arms`, `{arm}|cost`.
        features: Columns that the policy may see.
        categories: More such columns, to encode as categories even if they hold numbers or dates.
        components: Keep at most so many principal components of each column of vectors.
        per_arm: Give each arm its own block of features, so that a linear oracle fits each arm
            apart. False shares the features between arms and adds an indicator of the arm.
        shared_context: True keeps one vector for each context in place of the blocks. It is the
            same model, in time and memory that grow linearly in arms, but no feature may differ
            between a context's arms. `"prefer"` does so where none does, and None only if the
            blocks would also pass the limits.
        blanks: `"unavailable"` takes a blank reward or cost, or a missing row, to mean that the arm
            cannot be played in that context.
        **options: For `table`, such as `noise`, `null_arm` and `order`, in which contexts come as
            they first appear. `weights` may name a column.
    """
    if not hasattr(frame, "iloc") or not hasattr(frame, "columns"):
        raise TypeError(f"frame must be a pandas DataFrame, got {type(frame).__name__}")
    if shared_context not in (None, True, False, "prefer"):
        raise ValueError(f"shared_context must be True, False or 'prefer', got {shared_context!r}")
    components = None if components is None else _checks.count("components", components)
    names, contexts, kinds = list(map(str, _listed(arms))), _listed(context), _listed(categories)
    if arms is not None and not 0 < len(set(names)) == len(names):
        raise ValueError(f"arms must be a list of different names, got {arms!r}")
    usual = _layouts.usual_outcomes(bool(names))
    targets = [
        usual[0] if reward is None else reward,
        *_listed(usual[1] if costs is None else costs),
    ]
    seen = list(dict.fromkeys(_listed(features) + kinds))
    if names and _layouts.ARM not in str(targets[0]):
        raise ValueError(f"with arms, reward must be a name like '{{arm}}|score', got {reward!r}")
    if names and contexts == ["context"] and "context" not in frame.columns:
        contexts = []

    allows_blanks = _checks.choice("blanks", blanks, _layouts.BLANKS) == "unavailable"
    weighing = [options["weights"]] if isinstance(options.get("weights"), str) else []
    keys = [*contexts, *([] if names else [arm])]
    wanted = _layouts.spelled_out([*keys, *targets, *seen, *weighing], names)
    frame = _columns.flattened(frame, wanted)
    for name in wanted:
        if (n := list(frame.columns).count(name)) != 1:
            raise ValueError(f"frame has {n} columns named {name!r}; it has {list(frame.columns)}")
    if frame.empty or len(targets) < 2:
        raise ValueError(f"frame needs rows and costs, got {len(frame)} rows and costs={costs}")

    if names:
        layout = _layouts.wide(frame, contexts, names)
    else:
        layout = _layouts.long(frame, contexts, arm, allows_blanks)
    outcomes = np.dstack([layout.outcomes(target, allows_blanks) for target in targets])
    available = ~(np.isnan(outcomes).any(axis=2) | layout.is_absent)
    if not available.all():
        given = options.get("available")
        options["available"] = available if given is None else np.logical_and(available, given)
    if weighing:
        options["weights"] = _weights(layout, weighing[0])
    found = _read_features(layout, seen, kinds, components, available)
    is_shared = _is_shared(found, layout.rows.shape, per_arm, shared_context)
    resources = _layouts.resource_names(targets[1:])
    labels: dict[str, Any] = {"arm_names": layout.arms, "resource_names": resources}
    encoded = _encoded(found, layout.rows.shape, per_arm, is_shared)
    env = table(encoded, outcomes[..., 0], outcomes[..., 1:], **(labels | options))
    return in_blocks(env) if per_arm and not is_shared else env
