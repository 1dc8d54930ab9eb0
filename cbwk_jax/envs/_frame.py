"""A `table` from a long data frame, with one row per context and arm."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cbwk_jax._checks import MAX_TABLE_SIZE
from cbwk_jax.envs._table import block_per_arm, in_blocks, table
from cbwk_jax.types import Environment

if TYPE_CHECKING:
    import pandas as pd

MAX_ENCODED_FEATURES = 4096
# Such as 1,5 or $20 or 30 %: a number to a person, which must not pass for a category.
_NEARLY_A_NUMBER = r"[\s$€£¥%(+−-]*[.,]?\d[\d\s.,'’]*(?:[eE][+-]?\d+)?[\s$€£¥%)]*"


def _refuse(column: pd.Series, bad: Any, fault: str) -> None:
    if bad.any():
        i = int(np.asarray(bad).argmax())
        cell = str(column.iloc[i])[:40]
        raise ValueError(
            f"column {column.name!r}, row {column.index[i]}: {fault.format(repr(cell))}"
        )


def _filled(column: pd.Series) -> pd.Series:
    _refuse(column, column.isna() | (column.astype(str).str.strip() == ""), "the cell is empty")
    return column


def _as_floats(column: pd.Series) -> np.ndarray:
    import pandas as pd

    return pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)


def _numbers(column: pd.Series, advice: str = "") -> np.ndarray:
    values = _as_floats(_filled(column))
    _refuse(column, ~(np.abs(values) < 3e38), "{} is not a finite number" + advice)
    return values


def _is_category(column: pd.Series) -> bool:
    """Text, none of which looks like a number."""
    if column.dtype.name == "category":
        return True
    if column.dtype.kind in "biufmM":
        return False
    return not column.drop_duplicates().astype(str).str.fullmatch(_NEARLY_A_NUMBER).any()


def _warn_of_twins(column: pd.Series) -> None:
    """`Code` and `code.` may be one category typed twice, or two; only the user knows."""
    names = column.astype(str).drop_duplicates()
    plain = names.str.normalize("NFKC").str.casefold().str.strip(" .")
    if plain.duplicated().any():
        twins = names[(plain == plain[plain.duplicated()].iloc[0]).to_numpy()]
        warnings.warn(
            f"column {column.name!r}, rows {twins.index[0]} and {twins.index[1]}: "
            f"{twins.iloc[0]!a} and {twins.iloc[1]!a} are spelled differently, "
            "so they count as two categories",
            stacklevel=2,
        )


def _encode(column: pd.Series, as_category: bool) -> np.ndarray:
    """`[rows, width]`: one indicator per category, or the number centred into [-1, 1]."""
    if as_category:
        levels, codes = np.unique(_filled(column).astype(str).to_numpy(), return_inverse=True)
        _warn_of_twins(column)
        return codes[:, None] == np.arange(len(levels))
    values = _numbers(column, "; if the column holds categories, list it under categories")
    return (
        (values - values.mean())
        / (np.abs(values - values.mean()).max() if np.ptp(values) else np.inf)
    )[:, None]


def _layout(contexts: pd.Series, arms: pd.Series) -> tuple[np.ndarray, list[str]]:
    """The frame's row for each context and arm `[X, A]`, in order of first appearance."""
    (x, context_names), (a, arm_names) = (_filled(c).factorize() for c in (contexts, arms))
    pairs = x.astype(np.int64) * len(arm_names) + a
    order = pairs.argsort(kind="stable")
    repeats = np.flatnonzero(np.diff(pairs[order]) == 0)
    if len(repeats):
        first, second = order[repeats[0] : repeats[0] + 2]
        raise ValueError(
            f"columns {contexts.name!r} and {arms.name!r}, row {arms.index[second]}: the pair "
            f"({contexts.iloc[first]}, {arms.iloc[first]}) repeats row {arms.index[first]}"
        )
    if len(pairs) < len(context_names) * len(arm_names):
        short = (np.bincount(x) < len(arm_names)).argmax()
        absent = np.setdiff1d(np.arange(len(arm_names)), a[x == short])[0]
        raise ValueError(
            f"column {arms.name!r}: {str(arm_names[absent])!r} "
            f"(see row {arms.index[(a == absent).argmax()]}) "
            f"is missing for {contexts.name} {str(context_names[short])!r}, which starts at row "
            f"{contexts.index[(x == short).argmax()]}; every context needs every arm"
        )
    return order.reshape(len(context_names), -1), list(map(str, arm_names))


def _is_too_large(n_rows: int, width: int) -> bool:
    return width > MAX_ENCODED_FEATURES or width * n_rows > MAX_TABLE_SIZE


def _varying(frame: pd.DataFrame, features: list[str], rows: np.ndarray) -> str:
    """Where a feature first differs between the arms of a context, in words, if anywhere."""
    for name in features:
        codes = frame[name].factorize()[0][rows]
        for x, a in np.argwhere(codes != codes[:, :1]):
            first, other = frame.index[rows[x, [0, a]]]
            return f"column {name!r} differs between rows {first} and {other}"
    return ""


def _check_shared(varying: str, per_arm: bool) -> None:
    if not per_arm:
        raise ValueError("shared_context=True gives each arm a model, and per_arm=False does not")
    if varying:
        raise ValueError(f"shared_context=True needs one vector for each context, but {varying}")


def from_frame(
    frame: pd.DataFrame,
    *,
    context: str = "context",
    arm: str = "arm",
    reward: str = "reward",
    costs: str | Sequence[str] = "cost",
    features: str | Sequence[str] = (),
    categories: str | Sequence[str] = (),
    per_arm: bool = True,
    shared_context: bool | None = None,
    **options: Any,
) -> Environment:
    """A `table` from a frame with one row for every context and arm.

    Numeric features are centred and scaled, and text is encoded with one indicator per category.
    Arms and resources keep their names. Errors name rows by the frame's index.

    Args:
        frame: A pandas data frame.
        context: The column that says which context a row belongs to.
        arm: The column of arms' names.
        reward: The column of rewards.
        costs: One column for each resource.
        features: Columns that the policy may see.
        categories: More such columns, to encode as categories even if they hold numbers.
        per_arm: Give each arm its own block of features, so that a linear oracle fits each arm
            apart. False shares the features between arms and adds an indicator of the arm.
        shared_context: True keeps one vector for each context in place of the blocks. It is the
            same model, in time and memory that grow linearly in arms, but no feature may differ
            between a context's arms. None does so only where the blocks would pass the limits.
        **options: For `table`, such as `noise` and `null_arm`.
    """
    if not hasattr(frame, "iloc") or not hasattr(frame, "columns"):
        raise TypeError(f"frame must be a pandas DataFrame, got {type(frame).__name__}")
    costs, features, categories = (
        [x] if isinstance(x, str) else list(x) for x in (costs, features, categories)
    )
    features = list(dict.fromkeys(features + categories))
    for name in (context, arm, reward, *costs, *features):
        if (n := list(frame.columns).count(name)) != 1:
            raise ValueError(f"frame has {n} columns named {name!r}; it has {list(frame.columns)}")
    if frame.empty or not costs:
        raise ValueError(f"frame needs rows and costs, got {len(frame)} rows and costs={costs}")

    outcomes = np.column_stack([_numbers(frame[name]) for name in (reward, *costs)])
    rows, arm_names = _layout(frame[context], frame[arm])
    is_category = {name: name in categories or _is_category(frame[name]) for name in features}
    widths = {name: frame[name].nunique() if is_category[name] else 1 for name in features}
    d, n_arms = sum(widths.values()), len(arm_names)
    size = len(frame), n_arms * (1 + d) if per_arm else n_arms + d
    if shared_context is None:
        shared_context = per_arm and _is_too_large(*size) and not _varying(frame, features, rows)
    if shared_context:
        _check_shared(_varying(frame, features, rows), per_arm)
        size = len(rows), 1 + d
    if _is_too_large(*size):
        raise ValueError(
            f"{size[0]:,} rows with {size[1]:,} encoded features, from {n_arms} arms and "
            f"columns of widths {widths}, pass the limit of {MAX_ENCODED_FEATURES:,} features or "
            f"{MAX_TABLE_SIZE:,} numbers; drop a column, or share features between arms"
        )

    kept = rows[:, :1] if shared_context else rows
    used, order = np.unique(kept, return_inverse=True)
    columns = [_encode(frame[name].iloc[used], is_category[name]) for name in features]
    encoded = np.hstack([np.zeros((len(used), 0)), *columns])[order.reshape(kept.shape)]
    if shared_context:
        encoded = block_per_arm(encoded, 1)[:, 0]
    elif per_arm:
        encoded = block_per_arm(encoded, n_arms)
    else:
        encoded = np.dstack([np.tile(np.eye(n_arms), (len(rows), 1, 1)), encoded])
        encoded /= np.linalg.norm(encoded, axis=2).max()
    names: dict[str, Any] = {"arm_names": arm_names, "resource_names": costs}
    env = table(encoded, outcomes[rows, 0], outcomes[rows, 1:], **(names | options))
    return in_blocks(env) if per_arm and not shared_context else env
