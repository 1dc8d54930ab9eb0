"""A table's layout: long, with a row for each context and arm, or wide, with columns by arm."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cbwk_jax.core import checks
from cbwk_jax.core.lazy import pd
from cbwk_jax.data.tables import conversion

ARM = "{arm}"
Prices = Mapping[str, float]
_FEWEST_SUMMARISED, _SHOWN_DIGITS = 4, 0.005  # a spreadsheet may round what it saves
BLANKS = ("refused", "unavailable")
_OR_UNAVAILABLE = '. If the arm is not available there, pass blanks="unavailable" (--blanks)'


def _outcomes(column: pd.Series, allows_blanks: bool) -> np.ndarray:
    """The column as outcomes. Blank cells become NaN if they are allowed."""
    if not allows_blanks:
        return conversion.outcomes(conversion.filled(column, _OR_UNAVAILABLE))
    values, is_given = np.full(len(column), np.nan), ~conversion.is_blank(column)
    if is_given.any():
        values[is_given] = conversion.outcomes(column[is_given].infer_objects())
    return values


def listed(given: Any) -> list[Any]:
    is_one = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
    return [] if given is None else [given] if is_one else list(given)


def usual_outcomes(is_wide: bool) -> tuple[str, str]:
    """The default names of the columns of reward and cost."""
    return (ARM, f"{ARM}|cost") if is_wide else ("reward", "cost")


def _is_pattern(name: Any) -> bool:
    return isinstance(name, str) and ARM in name


def spelled_out(names: Sequence[Any], arms: Sequence[str]) -> list[str]:
    """The column names, with `{arm}` expanded for each arm. Price lists are left out."""
    columns = (name for name in names if not isinstance(name, Mapping))
    each = ([n.replace(ARM, a) for a in arms] if arms and _is_pattern(n) else [n] for n in columns)
    return list(dict.fromkeys(column for found in each for column in found))


def resource_names(costs: Sequence[str | Prices]) -> list[str]:
    """Short names: `{arm}|usd` and `arms.{arm}.usd` give `usd`, unless two would then be equal."""

    def short(cost: str) -> str:
        before, _, after = (part.strip(" |._-/:") for part in cost.partition(ARM))
        return after or before or "cost"

    full = ["cost" if isinstance(cost, Mapping) else cost for cost in costs]
    names = [short(cost) if _is_pattern(cost) else cost for cost in full]
    if len(set(names)) == len(names):
        return names
    return [f"prices {k}" if isinstance(cost, Mapping) else cost for k, cost in enumerate(costs)]


@dataclass(frozen=True)
class Layout:
    """`rows` `[X, A]` gives the frame's row for each context and arm.

    Where a pair `is_absent`, `rows` points to another row of the same context.
    """

    frame: pd.DataFrame
    rows: np.ndarray
    arms: list[str]
    is_wide: bool
    is_absent: np.ndarray | bool = False

    def cells(self, name: str) -> tuple[pd.Series, np.ndarray]:
        """The column, or all arms' columns joined, and each context and arm's index into it."""
        if not (self.is_wide and _is_pattern(name)):
            return self.frame[name], self.rows
        columns = [self.frame[column] for column in spelled_out([name], self.arms)]
        places = self.rows + len(self.frame) * np.arange(len(columns))
        return pd.concat(columns).rename(name), places

    def outcomes(self, source: str | Prices, allows_blanks: bool) -> np.ndarray:
        """The outcomes `[X, A]` from a column or a price list, with NaN for blank cells."""
        if isinstance(source, Mapping):
            given = {conversion.spelling(arm): price for arm, price in source.items()}
            prices = {a: given[key] for a in self.arms if (key := conversion.spelling(a)) in given}
            for arm in (arm for arm in self.arms if arm not in prices):
                raise ValueError(f"the price list lacks the arm {arm!r}; it has {list(given)}")
            for arm in self.arms:
                checks.number(f"the price of {arm!r}", prices[arm])
            return np.broadcast_to([float(prices[arm]) for arm in self.arms], self.rows.shape)
        if not (self.is_wide and _is_pattern(source)):
            return _outcomes(self.frame[source], allows_blanks)[self.rows]
        columns = spelled_out([source], self.arms)
        return np.column_stack([_outcomes(self.frame[name], allows_blanks) for name in columns])


def _context_codes(frame: pd.DataFrame, names: Sequence[str]) -> np.ndarray:
    """Each row's context, numbered in order of first appearance."""
    codes = np.zeros(len(frame), np.int64)
    for name in names:
        codes = pd.factorize(codes * len(frame) + conversion.labels(frame[name]).factorize()[0])[0]
    return codes


def _refuse_repeats(
    frame: pd.DataFrame, names: Sequence[str], keys: np.ndarray, advice: str
) -> None:
    order = keys.argsort(kind="stable")
    for i in np.flatnonzero(np.diff(keys[order]) == 0):
        first, second = order[i : i + 2]
        raise ValueError(
            f"column{'s' * (len(names) > 1)} {' and '.join(map(repr, names))}, row "
            f"{frame.index[second]}: ({', '.join(str(frame[n].iloc[first]) for n in names)}) "
            f"repeats row {frame.index[first]}; {advice}"
        )


def refuse_summary_row(layout: Layout, columns: np.ndarray) -> None:
    """Raise if the last row is the total or the mean of the others, as in many spreadsheets."""
    rows, last = np.ma.masked_invalid(columns[:-1]), np.ma.masked_invalid(columns[-1])
    if len(rows) < _FEWEST_SUMMARISED:
        return
    # A row may by chance equal the sum of one other, or the mean of many that barely differ.
    has_terms = ((rows != 0).sum(axis=0) > 1) & ~np.isnan(columns[-1])
    is_spread = rows.std(axis=0) > 20 * _SHOWN_DIGITS * abs(last)
    for name, summary, is_telling in [
        ("total", rows.sum(axis=0), has_terms.filled(False).any()),
        ("mean", rows.mean(axis=0), is_spread.filled(False).sum() > 3),
    ]:
        if is_telling and np.ma.allclose(last, summary, rtol=_SHOWN_DIGITS, atol=0):
            raise ValueError(
                f"row {layout.frame.index[-1]} holds the {name} of the rows above it; delete it, "
                "or if it is a context, move it up"
            )


def wide(frame: pd.DataFrame, contexts: Sequence[str], arms: list[str]) -> Layout:
    if contexts:
        advice = "name more columns as the context, or none to take each row as one"
        _refuse_repeats(frame, contexts, _context_codes(frame, contexts), advice)
    return Layout(frame, np.arange(len(frame))[:, None].repeat(len(arms), axis=1), arms, True)


def long(frame: pd.DataFrame, contexts: Sequence[str], arm: str, allows_blanks: bool) -> Layout:
    """The layout of a long table. Without `contexts`, each arm's nth row is in the nth context."""
    a, names = conversion.arm_names(frame[arm]).factorize()
    x = _context_codes(frame, contexts) if contexts else frame.groupby(a).cumcount().to_numpy()
    pairs = x.astype(np.int64) * len(names) + a
    _refuse_repeats(
        frame, [*contexts, arm], pairs, "if it takes two columns to name a context, name both"
    )
    if len(pairs) < (x.max() + 1) * len(names) and not (allows_blanks and contexts):
        short = (np.bincount(x) < len(names)).argmax()
        absent, start = np.setdiff1d(np.arange(len(names)), a[x == short])[0], (x == short).argmax()
        which = " and ".join(f"{name} {str(frame[name].iloc[start])!r}" for name in contexts)
        rare, n = np.bincount(a).argmin(), np.bincount(a).min()
        odd = f". Is {str(names[rare])!a} in row {frame.index[(a == rare).argmax()]} misspelled?"
        advice = odd if 2 * n <= x.max() else _OR_UNAVAILABLE * bool(contexts)
        raise ValueError(
            f"column {arm!r}: {str(names[absent])!r} "
            f"(see row {frame.index[(a == absent).argmax()]}) "
            f"is missing for {which or 'a context'}, which starts at row {frame.index[start]}; "
            f"every context needs every arm{advice}"
        )
    rows = np.full((x.max() + 1, len(names)), -1)
    rows[x, a] = np.arange(len(frame))
    stand_ins = np.where(rows < 0, rows.max(axis=1, keepdims=True), rows)
    return Layout(frame, stand_ins, list(map(str, names)), False, rows < 0)
