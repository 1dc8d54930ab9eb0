"""Writing a table to `results/`, with the command, commit and machine that it came from.

The manual includes these files, so running a script again updates its pages.
"""

from __future__ import annotations

import argparse
import functools
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[1]
RESULTS, FIGURES = ROOT / "experiments" / "results", ROOT / "docs" / "figures"
# The public data sets, by their names in the folder that `--data` gives.
ROUTING, PROMPTS = "llm-routing.csv", "llm-routing-prompts.parquet"
MSLR, AUCTIONS = "mslr-181-queries.txt.gz", "ipinyou-2997.csv.gz"


def _folder(path: str) -> Path:
    if not Path(path).is_dir():
        raise argparse.ArgumentTypeError(f"{path} is not a folder")
    return Path(path).resolve()


def parser_with_data(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--data", type=_folder, required=True, help="the folder of the data sets")
    return parser


def command() -> str:
    """The running script's command. The data's folder is left out, since it is a local path."""
    local = argparse.ArgumentParser(allow_abbrev=False)
    local.add_argument("--data")
    given, others = local.parse_known_args()
    script = ".".join(Path(sys.argv[0]).resolve().relative_to(ROOT).with_suffix("").parts)
    return shlex.join(["python", "-m", script, *others, *(["--data", "DATA"] * bool(given.data))])


@functools.cache
def commit() -> str:
    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words], cwd=ROOT, text=True).strip()

    is_edited = git("status", "--porcelain", "cbwk_jax", "experiments", ":!experiments/results")
    return git("rev-parse", "--short", "HEAD") + "-edited" * bool(is_edited)


def machine() -> str:
    import jax

    from cbwk_jax.core.machine import usable_cores
    from cbwk_jax.kernel.cpu.native import host

    cores = f"{usable_cores()} cores of {host().processor}"
    card = "" if jax.default_backend() == "cpu" else f"{jax.devices()[0].device_kind} and "
    return f"{card}{cores}, with jax {jax.__version__}"


def record(name: str, title: str, table: Any, form: str = "{:.2f}") -> None:
    """Print the table, and write it to `results/NAME.md`.

    Args:
        name: The page of the manual and the table's own name, as in `"paper/theory"`.
        title: The heading of the first column, which holds the rows' names.
        table: A data frame, or a dict from each row's name to a dict of its cells.
        form: The format of the cells that are not text already.
    """

    def cell(value: Any) -> str:
        if isinstance(value, str):
            return value
        return "" if pd.isna(value) else form.format(value).replace("-", "−")

    rows = pd.DataFrame([*table.values()], [*table]) if isinstance(table, dict) else table
    text = rows.map(cell).rename_axis(title).to_markdown(disable_numparse=True)
    text += f"\n\n<small>`{command()}` at commit {commit()}, on {machine()}.</small>\n"
    print(text, flush=True)
    path = RESULTS / f"{name}.md"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def with_interval(values: Any, decimals: int = 3) -> str:
    """The mean, ± half the width of its 95% interval."""
    from cbwk_jax.core.intervals import half_width

    values = np.ravel(np.asarray(values, float))
    half = half_width(values.std(ddof=1), len(values))
    return f"{values.mean():,.{decimals}f} ± {half:,.{decimals}f}".replace("-", "−")


def listed(values: Any, form: str = "{:.1f}") -> str:
    return ", ".join(form.format(value) for value in np.ravel(values)).replace("-", "−")
