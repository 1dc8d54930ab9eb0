"""Using a log's ids to find duplicated rows and missing choices, either of which biases estimates.

A *released* log is in the first format of an agent's log, with a line for each complete outcome.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from cbwk_jax.core.lazy import pd
from cbwk_jax.data.tables.conversion import is_blank

_ID = re.compile(r"(?i:(.*[\W_])?(uu|gu)?id)|.*[a-z]I[dD]")
_RELEASED = {"id", "arm", "probability", "reward", "cost", "features", "available"}
_FEWEST_GAPS, _GAPS_PER_ROW = 10, 0.025


def repeat_message(first: Any, second: Any, name: str) -> str:
    return (
        f"row {second} of the log repeats row {first} whole, its {name!r} included. Remove the "
        f"copies; or if they are separate choices, drop or rename the column {name!r}"
    )


def refuse_repeats(frame: pd.DataFrame, not_ids: Sequence[str]) -> None:
    """Raise if a row is duplicated, id and all. `user_id` is no id if different rows share it."""
    names = [x for x in frame.columns if _ID.fullmatch(str(x)) and x not in not_ids]
    for name in (x for x in names if list(frame.columns).count(x) == 1):
        own = frame[~is_blank(frame[name])]
        # Lists are slow to compare, so find the candidates by the other columns first.
        is_plain = [not pd.api.types.infer_dtype(x).startswith("mixed") for _, x in own.items()]
        cells = own.loc[:, is_plain]
        cells = cells.assign(**{name: own[name].astype(str)}).reset_index(drop=True)
        if name.casefold() != "id" and not cells.drop_duplicates()[name].is_unique:
            continue
        alike = own[cells.duplicated(keep=False).to_numpy()].astype(str).fillna("")
        for second in np.flatnonzero(alike.duplicated()):
            first = (alike == alike.iloc[second].to_numpy()).all(axis=1).argmax()
            raise ValueError(repeat_message(alike.index[first], alike.index[second], name))


def is_released_log(frame: pd.DataFrame) -> bool:
    """Whether the frame has exactly the columns and types of a released log."""
    if frame.empty or sorted(map(str, frame.columns)) != sorted(_RELEASED):
        return False
    has_numbers = frame["id"].dtype.kind == "i" and frame["probability"].dtype.kind in "if"
    is_whole = has_numbers and frame["reward"].notna().all()
    return is_whole and all(isinstance(cell, dict) for cell in frame["available"])


def refuse_copied_log(frame: pd.DataFrame) -> None:
    """Raise if every row of a noisy log is duplicated.

    A released log's ids restart after each `load`, so some of its rows may be equal by chance.
    """
    is_noisy = frame.groupby("arm").reward.nunique().max() > 1
    has_copies = is_noisy and frame.id.duplicated(keep=False).all()
    if has_copies and frame.astype(str).duplicated(keep=False).all():
        refuse_repeats(frame, [])


def missing_choices(ids: Sequence[int]) -> str:
    """A message if many gaps in a released log's ids show lost choices, and else "".

    Refused requests also leave gaps, but few and long ones.
    """
    steps = np.diff(np.unique(ids))
    if (steps > 1).sum() < max(_FEWEST_GAPS, _GAPS_PER_ROW * len(steps)):
        return ""
    return (
        f"its ids skip {(steps - 1).sum():,} choices, which that agent left out because their "
        "outcomes never came. If silence means failure, the log overstates every arm, and a new "
        "one is needed. If they were just not graded, pass drop_missing=True"
    )
