"""Readable tables. An interval is shown as ± its longer side, in the digits it merits."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from cbwk_jax.core.lazy import pd
from cbwk_jax.core.protocols.constraints import USUALLY

_WITH_INTERVALS = ("reward", "regret", "rounds", "spent", "difference", "slope", "violation_slope")
_MOST_DIGITS = 6
_ROOTS = {"√": "", "∛": "[3]", "∜": "[4]"}
_ROOT = re.compile(r"([√∛∜])\s*(?:\(([^()]*)\)|([^\W_]+(?:\.\d+)?))?")


def plus_minus(mean: float, half: float, digits: int = 0) -> str:
    """Two digits of the half-width, and the mean to the same place or to at least `digits`."""
    if not math.isfinite(mean):
        return "nan"
    unit = max(half if half > 0 else 0, abs(mean) * 10.0 ** (2 - _MOST_DIGITS)) or 1
    if digits and abs(mean) > unit / 100:
        unit = min(unit, abs(mean) * 10.0 ** (2 - digits))
    decimals = max(1 - math.floor(math.log10(unit)), 1)
    return f"{mean:.{decimals}f}" + (f" ± {half:.{decimals}f}" if math.isfinite(half) else "")


def with_half_widths(table: pd.DataFrame, digits: int = 0) -> pd.DataFrame:
    shown = table.copy()
    for name in (x for x in table if x.startswith(_WITH_INTERVALS) and f"{x}_low" in table):
        high, low = shown.pop(f"{name}_high"), shown.pop(f"{name}_low")
        half = np.maximum(high - table[name], table[name] - low)
        shown[name] = [plus_minus(x, h, digits) for x, h in zip(table[name], half, strict=True)]
    return shown


def _latex_text(text: str) -> str:
    """Escape for LaTeX. Unlike pylatexenc, put the word or brackets after a root sign under it."""
    from pylatexenc.latexencode import unicode_to_latex

    if not (root := _ROOT.search(text)):
        return unicode_to_latex(text, unknown_char_warning=False)
    inside, degree = root[2] or root[3] or "", _ROOTS[root[1]]
    if not re.fullmatch("[A-Za-z0-9.]*", inside):
        inside = rf"\mbox{{{_latex_text(inside)}}}"
    sign = rf"\sqrt{degree}{{{inside}}}" if inside else r"\surd"
    return f"{_latex_text(text[: root.start()])}${sign}${_latex_text(text[root.end() :])}"


def _label(value: Any) -> str:
    if isinstance(value, str):  # in braces, since `\\` would take a leading [ or * as its own
        text = _latex_text(" ".join(value.split()))
        return "{" + text + "}" if text.startswith(("[", "*")) else text
    return r"$\infty$" if value == math.inf else f"{value:.5g}" if value < 1e5 else f"{value:.0f}"


def _cells(table: pd.DataFrame, of: str, is_more_better: bool, rivals: list[str]) -> list[str]:
    """The best in each group of `rivals` is bold, among the rows that meet their constraints."""
    met = table["met"] if "met" in table else np.ones(len(table))
    merit = (table[of] if is_more_better else -table[of]).where(met >= USUALLY)
    best = (
        merit.groupby([table[name] for name in rivals]).transform("max") if rivals else merit.max()
    )
    is_bold = (merit == best) & ("policy" in table and table.policy.nunique() > 1)
    flags = table["flagged"] if "flagged" in table else np.zeros(len(table), int)
    cells = []
    for text, bold, share, n in zip(with_half_widths(table)[of], is_bold, met, flags, strict=True):
        number = text.replace("±", r"\pm")
        cell = "--" if text == "nan" else rf"{{\boldmath${number}$}}" if bold else f"${number}$"
        if share < USUALLY:
            cell += rf" (met {math.floor(100 * share + 1e-9)}\%)"
        cells.append(cell + (f" ({n} flagged)" if n else ""))
    return cells


def as_latex(table: pd.DataFrame, of: str, is_more_better: bool) -> str:
    """A row for each policy and a column for each budget, with `of` as mean ± interval."""
    names = [name for name in ("env", "horizon", "policy") if name in table]
    rivals = [name for name in ("env", "horizon", "budget") if name in table]
    budgets = table["budget"] if "budget" in table else [of] * len(table)
    rows: dict[Any, dict[Any, str]] = {}
    each = (
        table[names].to_numpy(object).tolist(),
        budgets,
        _cells(table, of, is_more_better, rivals),
    )
    for key, budget, cell in zip(*each, strict=True):
        rows.setdefault(tuple(key), {})[budget] = cell
    columns = list(dict.fromkeys(budgets))
    heads = [_label(x) if isinstance(x, str) else f"$B$ = {_label(x)}" for x in columns]
    lines = [[*names, *heads], *([*map(_label, key), *row.values()] for key, row in rows.items())]
    head, *body = (" & ".join(line) + r" \\" for line in lines)
    opening = rf"\begin{{tabular}}{{{'l' * len(names)}{'r' * len(columns)}}}"
    return "\n".join([opening, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""])
