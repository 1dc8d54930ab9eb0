"""What all plots share: styles that survive greyscale, legends that fit, panels, and files."""

from __future__ import annotations

import math
import os
import textwrap
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cbwk_jax.core.files import written_whole

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # for users' names
DPI = 150
_DASHES = ("-", "--", "-.", ":", (0, (4, 1, 1, 1, 1, 1)))
_MARKERS = "os^Dv*PX<>hp"
_PANEL, _MOST_COLUMNS = (4.0, 3.2), 3  # inches, and panels in a row
_LINE = 36  # characters of a name
_FEW, _SHORT = 6, 24  # up to this many names, of up to this length, fit inside the axes
_LEGEND = {"frameon": False, "fontsize": "small", "handlelength": 3, "handleheight": 1.2}
_OURS: weakref.WeakSet[Any] = weakref.WeakSet()  # figures that we made, and so may resize


def style(i: int, spaced: bool = False) -> dict[str, Any]:
    """The ith policy's line style. `spaced` markers are staggered between policies."""
    dashes = _DASHES[(i + i // 10) % len(_DASHES)]  # a colour comes back with other dashes
    own = {"color": f"C{i % 10}", "linestyle": dashes, "linewidth": 1.3}
    own |= {"marker": _MARKERS[i % len(_MARKERS)], "markersize": 4.5}
    return own | ({"markevery": (0.04 + 0.06 * (i % 4), 0.24)} if spaced else {})


def wrapped(name: Any, width: int = _LINE) -> str:
    return textwrap.fill(str(name), width)


def opened(ax: Axes | None, title: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        figure, ax = pyplot.subplots(layout="constrained")
        _OURS.add(figure)
    ax.set_title(wrapped(title, 40), fontsize="medium", **AS_TEXT)
    return ax


def _legend(owner: Any, handles: Sequence[Any], names: Sequence[str], **options: Any) -> Any:
    """Show names literally, without reading $ as mathematics or hiding a leading underscore."""
    legend = owner.legend(handles, ["x"] * len(handles), **_LEGEND, **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **AS_TEXT)
    return legend


def _widest_legend(owner: Any, handles: Sequence[Any], names: Sequence[str], **options: Any) -> Any:
    """A legend with as many columns as fit the width of its axes or figure."""
    for n_columns in range(min(len(names), 6), 1, -1):
        legend = _legend(owner, handles, names, ncols=n_columns, **options)
        if legend.get_window_extent().width < 0.98 * owner.bbox.width:
            return legend
        legend.remove()
    return _legend(owner, handles, names, **options)


def legend(ax: Axes, handles: Sequence[Any], names: Iterable[Any], below: bool = False) -> None:
    """Add a legend. If it would cover the plot and we made the figure, the figure grows for it."""
    texts = list(map(wrapped, names))
    if below:
        _widest_legend(ax, handles, texts, loc="upper center", bbox_to_anchor=(0.5, -0.2))
    else:
        _legend(ax, handles, texts)
    if ax.figure in _OURS and (below or len(texts) > _FEW or max(map(len, texts)) > _SHORT):
        _make_room(ax.figure, [ax], 1)


def _make_room(figure: Any, axes: Sequence[Axes], n_rows: int) -> None:
    """Enlarge the figure for long labels on the y axis, and for one legend under all panels."""
    (width, height), dpi = figure.get_size_inches(), figure.dpi
    boxes = [[text.get_window_extent() for text in ax.get_yticklabels()] for ax in axes]
    widest = max((box.width for own in boxes for box in own), default=0) / dpi
    tallest = max((len(own) * box.height for own in boxes for box in own), default=0) / dpi
    width, height = width + max(widest - 0.6, 0), max(height, n_rows * (1.25 * tallest + 1))
    figure.set_size_inches(width, height)
    entries: dict[str, Any] = {}
    for own in filter(None, (ax.get_legend() for ax in axes)):
        entries |= {t.get_text(): h for t, h in zip(own.texts, own.legend_handles, strict=True)}
        own.set(visible=False, in_layout=False)
    if entries:
        shared = _widest_legend(figure, [*entries.values()], [*entries], loc="outside lower center")
        figure.set_size_inches(width, height + shared.get_window_extent().height / dpi)


def panels(figure: Figure, groups: Sequence[Sequence[Callable[..., Any]]], **options: Any) -> Any:
    """Call each function with an `ax`. Each group starts a row, and wraps."""
    longest = max(map(len, groups))
    n_columns = math.ceil(longest / math.ceil(longest / _MOST_COLUMNS))
    rows = [group[i : i + n_columns] for group in groups for i in range(0, len(group), n_columns)]
    figure.set_size_inches(max(_PANEL[0] * n_columns, 5.5), _PANEL[1] * len(rows))
    figure.set_layout_engine("constrained")
    drawn = []
    for row, axes in zip(
        rows, figure.subplots(len(rows), n_columns, squeeze=False, **options), strict=True
    ):
        drawn += [draw(ax=ax) for draw, ax in zip(row, axes, strict=False)]
        for unused in axes[len(row) :]:
            unused.remove()
    _make_room(figure, drawn, len(rows))
    return np.array(drawn, object)


def save(plot: Any, path: str | os.PathLike[str]) -> None:
    """Write a figure in the format that its name ends in, such as `.pdf`, `.svg` or `.png`.

    A PDF embeds TrueType fonts, not the Type 3 ones that publishers refuse, and an SVG draws its
    letters. No setting of Matplotlib's stays changed.

    Args:
        plot: What any plot returns, or a figure.
        path: The file. An existing one is replaced only once the new one is complete.
    """
    import matplotlib

    first, target = np.ravel(np.array(plot, object))[0], Path(path).expanduser()
    figure = getattr(first, "figure", None)
    if figure is None:
        raise TypeError(f"plot must be axes or a figure, got {type(first).__name__}")
    figure, kind = figure.figure, target.suffix.lower().removeprefix(".")  # from a subfigure's too
    if kind not in figure.canvas.get_supported_filetypes():
        raise ValueError(
            f"path must end in a format such as .pdf, .svg or .png, got {target.name!r}"
        )
    fonts: Any = {"pdf.fonttype": 42, "ps.fonttype": 42}
    with matplotlib.rc_context(fonts), written_whole(target) as file:
        figure.savefig(file, format=kind, dpi=DPI)
