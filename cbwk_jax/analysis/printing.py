"""Tables for people to read: each interval as ± its longer side, in the digits that it supports."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_WITH_INTERVALS = ("reward", "regret", "difference", "slope")
_MOST_DIGITS = 6
_ROOTS = {"√": "", "∛": "[3]", "∜": "[4]"}
_ROOT = re.compile(r"([√∛∜])\s*(?:\(([^()]*)\)|([^\W_]+(?:\.\d+)?))?")


def plus_minus(mean: float, half: float, digits: int = 0) -> str:
    """Two digits of the half-width, and the mean to match, or to at least so many `digits`."""
    if not math.isfinite(mean):
        return "nan"
    unit = max(half if half > 0 else 0, abs(mean) * 10.0 ** (2 - _MOST_DIGITS)) or 1
    if digits and abs(mean) > unit / 100:
        unit = min(unit, abs(mean) * 10.0 ** (2 - digits))
    decimals = max(1 - math.floor(math.log10(unit)), 1)
    return f"{mean:.{decimals}f}" + (f" ± {half:.{decimals}f}" if math.isfinite(half) else "")


def with_half_widths(table: pd.DataFrame, digits: int = 0) -> pd.DataFrame:
    shown = table.copy()
    for name in (name for name in _WITH_INTERVALS if f"{name}_low" in table):
        high, low = shown.pop(f"{name}_high"), shown.pop(f"{name}_low")
        half = np.maximum(high - table[name], table[name] - low)
        shown[name] = [plus_minus(x, h, digits) for x, h in zip(table[name], half, strict=True)]
    return shown


def _latex_text(text: str) -> str:
    """A root sign takes the word or the brackets after it, which the library leaves outside."""
    from pylatexenc.latexencode import unicode_to_latex

    if not (root := _ROOT.search(text)):
        return unicode_to_latex(text, unknown_char_warning=False)
    inside, degree = root[2] or root[3] or "", _ROOTS[root[1]]
    if not re.fullmatch("[A-Za-z0-9.]*", inside):
        inside = rf"\mbox{{{_latex_text(inside)}}}"
    sign = rf"\sqrt{degree}{{{inside}}}" if inside else r"\surd"
    return f"{_latex_text(text[: root.start()])}${sign}${_latex_text(text[root.end() :])}"


def as_latex(table: pd.DataFrame) -> str:
    def cell(column: str, value: Any) -> str:
        if column in _WITH_INTERVALS and value != "nan":
            return "$" + value.replace("±", r"\pm") + "$"
        if isinstance(value, str):  # in braces, since `\\` would take a leading [ or * as its own
            text = _latex_text(" ".join(value.split()))
            return "{" + text + "}" if text.startswith(("[", "*")) else text
        return "" if math.isnan(value) else f"{value:.5g}" if abs(value) < 1e5 else f"{value:.0f}"

    shown = with_half_widths(table if table.flagged.any() else table.drop(columns="flagged"))
    rows = [[cell("", name) for name in shown.columns]]
    rows += (list(map(cell, shown.columns, row)) for row in shown.itertuples(index=False))
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    sides = "".join("r" if table[name].dtype.kind in "iuf" else "l" for name in shown.columns)
    lines = [rf"\begin{{tabular}}{{{sides}}}", r"\hline", head, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", ""])
