"""Printing and writing the commands' tables and figures, and checking the folder for them."""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cbwk_jax.analysis.printing import with_half_widths
from cbwk_jax.core.files import written_whole
from cbwk_jax.core.lazy import pd, xr
from cbwk_jax.core.machine import usable_cores
from cbwk_jax.plots._figures import AS_TEXT, DPI, panels, save, wrapped

Task = Callable[[], None]


def _quietly(tasks: Sequence[Task]) -> None:
    try:
        for task in tasks:
            task()
    except BaseException:  # the parent runs these tasks again, and reports the error
        sys.exit(1)


def in_processes(tasks: Sequence[Task], sizes: Sequence[int]) -> None:
    """Share tasks that call no JAX among processes, since Matplotlib holds the interpreter's lock.

    `sizes` are their relative costs. Only Linux forks safely, so elsewhere they run in turn.
    """
    n = max(min(usable_cores(), len(tasks)), 1) if sys.platform == "linux" else 1
    shares, loads = [list[Task]() for _ in range(n)], [0] * n
    for i in sorted(range(len(tasks)), key=lambda i: -sizes[i]):
        least = loads.index(min(loads))
        shares[least].append(tasks[i])
        loads[least] += sizes[i]
    helpers = [
        multiprocessing.get_context("fork").Process(target=_quietly, args=[share])
        for share in shares[1:]
    ]
    with warnings.catch_warnings(action="ignore"):  # fork warns of JAX's threads, which are idle
        for helper in helpers:
            helper.start()
    for task in shares[0]:
        task()
    for helper, share in zip(helpers, shares[1:], strict=True):
        helper.join()
        for task in share if helper.exitcode else ():
            task()


def _as_text(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if risky else cell


def write_table(table: pd.DataFrame, path: Path) -> None:
    with written_whole(path) as file:
        table.map(_as_text).rename(columns=_as_text).to_csv(file, index=False, float_format="%.8g")


def print_table(table: pd.DataFrame, digits: int = 0) -> None:
    """Print without the columns of a grid's parameters, which the policies' names repeat."""
    parameters = table.loc[:, "family":].columns if "family" in table else []
    shown = table.drop(columns=[name for name in parameters if name != "choice"])
    print(with_half_widths(shown, digits).to_string(index=False, float_format="{:.5g}".format))


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=("png", "pdf", "svg"), default="png", help="of figures")


def each(plot: Callable[..., Any], results: xr.Dataset, axis: str) -> list[Callable[..., Any]]:
    """A drawing function for each label on this axis."""
    return [partial(plot, results, **{axis: label}) for label in results[axis].values.tolist()]


def write_panels(results: xr.Dataset, groups: Sequence[Any], path: Path) -> None:
    """Each group of plots starts a row, under the results' note."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    # With a canvas of its own, at the file's resolution, each text is measured once.
    figure = FigureCanvasAgg(Figure(dpi=DPI)).figure
    panels(figure, groups, sharey=path.stem.startswith("arm_shares"))
    title = f"{results.attrs['note']}; {results.sizes['trial']} trials".removeprefix("; ")
    figure.suptitle(wrapped(title, 60), fontsize="medium", **AS_TEXT)
    figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
    figure.set_layout_engine(None)  # or saving would draw it twice
    save(figure, path)


def write_figures(results: xr.Dataset, figures: dict[Path, Any], may_fork: bool) -> None:
    tasks = [partial(write_panels, results, groups, path) for path, groups in figures.items()]
    if may_fork:
        importlib.import_module("matplotlib.figure")  # once, for all the processes
        return in_processes(tasks, [sum(map(len, groups)) for groups in figures.values()])
    for task in tasks:
        task()


def claim(folder: Path, names: Sequence[str], overwrite: bool) -> None:
    """Before any long work, refuse to replace earlier results or to use an unfit folder."""
    earlier = [name for name in names if (folder / name).exists()]
    if earlier and not overwrite:
        raise ValueError(
            f"--out {folder} already holds {earlier[0]}; pass --overwrite to replace it"
        )
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"--out {folder} is a file, not a folder")
    existing = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ValueError(f"--out {folder} cannot be written: {existing} is not a writable folder")
