"""Turning a policy that is given as a function, a dict or a table into `Chances`."""

from __future__ import annotations

import functools
import os
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cbwk_jax.core.labels import NULL_ARM, arm_labels, is_labelled
from cbwk_jax.core.lazy import pd
from cbwk_jax.data.logs.log import Log
from cbwk_jax.data.tables import conversion
from cbwk_jax.data.tables.headers import key
from cbwk_jax.data.tables.reading import read_columns
from cbwk_jax.offline.estimates import Chances

_ROUNDING = 0.025  # by which a row's probabilities may miss 1


class LogRow(dict[Any, Any]):
    """A row of the log. Its cells can be read by key or as attributes, ignoring case."""

    def __missing__(self, name: Any) -> Any:
        if len(alike := [own for own in self if key(own) == key(name)]) == 1:
            return self[alike[0]]
        raise KeyError(
            f"a policy sees the columns {list(self)}, and not {name!r}; it never sees the logged "
            "arm, its probability or its outcomes"
        )

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None


class Actions:
    """Looks up the index of an arm by its label, however the label is spelled."""

    def __init__(self, log: Log) -> None:
        self.names = arm_labels(log.spec)
        self._places = {conversion.spelling(x): i for i, x in enumerate([*self.names, NULL_ARM])}
        spelled = map(conversion.spelling, self.names)
        self._takes_indices = not any(x.lstrip("-").isdecimal() for x in spelled)
        self.place = functools.lru_cache(None, typed=True)(self._look_up)

    def __contains__(self, label: Any) -> bool:
        return conversion.spelling(label) in self._places

    def _look_up(self, label: Any) -> int:
        """None is the null arm. An integer is an index, unless some arm's label is an integer."""
        label = NULL_ARM if label is None else label
        if isinstance(label, bool | np.bool_) and label not in self:
            label = int(label)
        if label in self:
            return self._places[conversion.spelling(label)]
        is_index = self._takes_indices and isinstance(label, int | np.integer)
        if is_index and 0 <= label < len(self.names):
            return int(label)
        raise ValueError(
            f"{label!r} is not one of the log's arms {reprlib.repr(self.names)}; list an arm that "
            "the log never tried under arms="
        )

    def fill(self, row: np.ndarray, choice: Any) -> None:
        """Write a choice into `row`: one arm, a mapping of probabilities, or a list of them."""
        if is_labelled(choice):
            for label, chance in choice.items():
                row[self.place(label)] += chance
        elif isinstance(choice, str) or not np.ndim(choice):
            row[self.place(choice.item() if hasattr(choice, "item") else choice)] = 1
        else:
            row[:] = self.widened(np.asarray(choice, float)[None])[0]

    def widened(self, table: np.ndarray) -> np.ndarray:
        if table.ndim != 2 or table.shape[1] - len(self.names) not in (0, 1):
            raise ValueError(
                f"it must give a probability for each of the arms {reprlib.repr(self.names)}, "
                f"got shape {list(table.shape[1:])}"
            )
        return np.pad(table, ((0, 0), (0, len(self.names) + 1 - table.shape[1])))


def _normalised(table: np.ndarray, labels: Any) -> np.ndarray:
    sums = table.sum(axis=1)
    for i in np.flatnonzero(~(abs(sums - 1) <= _ROUNDING) | (table < 0).any(axis=1)):
        raise ValueError(
            f"its probabilities must be at least 0 and sum to 1, but for row {labels[i]} the "
            f"least is {table[i].min():g} and the sum is {sums[i]:g}"
        )
    return table / sums[:, None]


def _of_function(
    function: Callable[[LogRow], Any], rows: pd.DataFrame, actions: Actions
) -> Chances:
    names, places, index = list(rows.columns), dict[bytes, int](), np.zeros(len(rows), int)
    for i, (label, *cells) in enumerate(rows.itertuples(name=None)):
        try:
            own = np.zeros(len(actions.names) + 1)
            actions.fill(own, function(LogRow(zip(names, cells, strict=True))))
        except Exception as error:
            error.add_note(f"It was given row {label} of the log.")
            raise
        index[i] = places.setdefault(own.tobytes(), len(places))
    table = np.frombuffer(b"".join(places)).reshape(len(places), -1)
    return Chances(_normalised(table, rows.index[np.unique(index, return_index=True)[1]]), index)


def _keys(frame: pd.DataFrame) -> pd.MultiIndex:
    def spelled(column: pd.Series) -> np.ndarray:
        codes, values = column.factorize(use_na_sentinel=False)
        return np.array(list(map(conversion.spelling, values)), object)[codes]

    return pd.MultiIndex.from_arrays([spelled(column) for _, column in frame.items()])


def _joined(keys: pd.DataFrame, rows: pd.DataFrame) -> np.ndarray:
    """For each row of the log, the position of the table's row that has the same keys."""
    own, names = _keys(keys), list(keys.columns)
    for i in np.flatnonzero(own.duplicated()):
        raise ValueError(f"it has several rows for {dict(zip(names, own[i], strict=True))}")
    places = own.get_indexer(wanted := _keys(rows))
    for i in np.flatnonzero(places < 0):
        missing = dict(zip(names, wanted[i], strict=True))
        raise ValueError(f"it has no row for {missing}, which row {rows.index[i]} of the log has")
    return places


def _aligned(own: pd.Index, wanted: pd.Index) -> np.ndarray:
    """The table's row for each log row: by position under a default index, and else by label."""
    is_numbered = own.dtype.kind == "i" and (own == np.arange(len(own))).all()
    has_labels = own.is_unique and wanted.isin(own).all()
    if own.equals(wanted):
        return np.arange(len(own))
    if has_labels and is_numbered and len(own) == len(wanted):
        raise ValueError(
            "its index numbers its rows in order, and the log's has the same numbers in another "
            "order. Give it the log's index, or pass .to_numpy() to go by position"
        )
    if has_labels and not is_numbered:
        return own.get_indexer(wanted)
    if len(own) != len(wanted) or not (is_numbered or own.is_monotonic_increasing):
        raise ValueError(
            f"its {len(own):,} rows do not match the log's {len(wanted):,}. Give it a row for each "
            "of the log's, in their order or with their index, or a column to join on"
        )
    return np.arange(len(own))


def _of_frame(frame: pd.DataFrame, rows: pd.DataFrame, actions: Actions) -> Chances:
    known = {key(name): name for name in rows.columns}
    if any(key(name) in known for name in frame.index.names if name is not None):
        frame = frame.reset_index()
    arms = [name for name in frame.columns if name in actions]
    keys = [name for name in frame.columns if name not in actions]
    if not frame.columns.is_unique:
        raise ValueError(f"it has two columns of one name, in {reprlib.repr(list(frame.columns))}")
    if not is_labelled(frame) and not arms:
        table, keys = actions.widened(frame.to_numpy(float)), []
    else:
        for name in (name for name in keys if key(name) not in known):
            raise ValueError(
                f"its column {name!r} is neither one of the arms {reprlib.repr(actions.names)} "
                f"nor one of the log's columns {list(rows.columns)} to join on"
            )
        table = np.zeros((len(frame), len(actions.names) + 1))
        for name in arms:
            table[:, actions.place(name)] += conversion.finite(frame[name])
    table = _normalised(table, frame.index)
    if keys:
        own = conversion.typed(frame[keys])
        return Chances(table, _joined(own, rows[[known[key(x)] for x in keys]]))
    return Chances(table, _aligned(frame.index, rows.index))


def _of_file(path: Path, rows: pd.DataFrame, actions: Actions) -> Chances:
    names = [*actions.names, NULL_ARM]
    frame = read_columns(path, [], names, optional=names, keep_others=True)
    if all(name in actions for name in frame.columns):
        frame = frame.set_axis(rows.index if len(frame) == len(rows) else range(len(frame)))
    return _of_frame(frame, rows, actions)


def probabilities(given: Any, log: Log, rows: Callable[[], pd.DataFrame]) -> Chances:
    """Each action's probability in each row. `rows()` returns the columns that a policy may see."""
    actions, n = Actions(log), len(log.arms)
    if callable(given):
        return _of_function(given, rows(), actions)
    if isinstance(given, pd.DataFrame):
        return _of_frame(given, rows(), actions)
    if isinstance(given, str | os.PathLike):
        return _of_file(Path(given), rows(), actions)
    if isinstance(given, Mapping) or np.ndim(given) == 1:
        actions.fill(mix := np.zeros(len(actions.names) + 1), given)
        return Chances(_normalised(mix[None], [0]), np.zeros(n, int))
    if np.ndim(given) != 2:
        raise TypeError(
            "a policy must be one of cbwk_jax.policies, a function of a row, or a table of "
            f"probabilities, got {reprlib.repr(given)}"
        )
    if len(table := actions.widened(np.asarray(given, float))) != n:
        raise ValueError(f"it must have a row for each of the log's {n:,}, got {len(table):,}")
    return Chances.each(_normalised(table, range(n)))
