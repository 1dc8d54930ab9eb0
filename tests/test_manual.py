"""The manual's examples and the notebooks run as written.

`python -m tests.test_manual` writes the examples' outputs into their pages, and their figures
into docs/figures.
"""

import contextlib
import io
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
import pytest
from matplotlib import pyplot

from cbwk_jax.cli import parser

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "experiments" / "results"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
EXAMPLE = re.compile(r"^(```python\n(.*?)^```\n)(?:\n```text\n(.*?)^```\n)?", re.S | re.M)
WITH_EXAMPLES = [page for page in PAGES if EXAMPLE.search(page.read_text())]
NUMBER = r"-?\d+(?:[.,]\d*)*(?:e[-+]?\d+)?"


def printed_by(scripts):
    """In this process, since a new one would spend most of its time importing and compiling."""
    names = {"__name__": "__main__"}
    for script in scripts:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(script, "example.py", "exec"), names)
        yield re.sub(r" +$", "", output.getvalue(), flags=re.M)
    pyplot.close("all")


def words(output):
    """Rounding on another processor may move the numbers, and the padding with them."""
    return re.sub(NUMBER, " # ", output).split()


@pytest.mark.filterwarnings("ignore:tune chose the edge")
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda p: f"{p.parent.name}/{p.stem}")
def test_examples_print_what_their_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, scripts, shown = zip(*EXAMPLE.findall(page.read_text()), strict=True)
    assert [*map(words, printed_by(scripts))] == [*map(words, shown)]


def test_every_cbwk_command_in_the_manual_parses():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    blocks = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.S | re.M))
    commands = re.findall(r"^cbwk (.*)", blocks, re.M)
    assert len(commands) >= 3
    assert all(parser().parse_args(shlex.split(line, comments=True)).command for line in commands)


def test_every_table_of_results_is_included_once_and_names_its_commit():
    text = "".join(page.read_text() for page in PAGES)
    included = sorted(RESULTS / name for name in re.findall(r'^--8<-- "(.*)"$', text, re.M))
    assert included == sorted(RESULTS.rglob("*.md")) != []
    assert [x for x in included if not re.search(r"commit [0-9a-f]{7,},", x.read_text())] == []


def test_the_readmes_figures_are_those_of_the_results():
    """They are the bold ones. Each must stand in the table that its paragraph links to."""
    checked = 0
    for paragraph in (ROOT / "README.md").read_text().split("\n\n"):
        pages = re.findall(r"\((docs/results/\w+\.md)", paragraph)
        text = "".join((ROOT / page).read_text() for page in pages)
        tables = "".join((RESULTS / x).read_text() for x in re.findall(r'--8<-- "(.*)"', text))
        for figure in re.findall(rf"\*\*({NUMBER})", paragraph):
            assert figure in re.findall(NUMBER, tables)
            checked += 1
    assert checked >= 4


def test_the_readmes_links_lead_to_files():
    """`make docs` checks those of the manual."""
    for name in "README.md", "CHANGELOG.md", "CONTRIBUTING.md":
        links = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / name).read_text())
        assert links and [link for link in links if not (ROOT / link).exists()] == []


@pytest.mark.filterwarnings("ignore:tune chose the edge")
@pytest.mark.thorough(path=[x for x in NOTEBOOKS if x.stem != "1_quick_start"])  # like the manual's
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda p: p.stem)
def test_notebooks_run_without_real_data(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CBWK_QUICK", "1")
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    printed = "".join(printed_by(cell.source for cell in cells))
    assert ("STAND-IN" in printed) == ("DATA = " in path.read_text())
    stored = str([cell.outputs for cell in cells])
    assert "reward" in stored and "stderr" not in stored  # `make notebooks` stores them


def refresh(page):
    text = page.read_text()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        outputs = iter([*printed_by(script for _, script, _ in EXAMPLE.findall(text))])
        for figure in Path().glob("*.png"):
            shutil.copy(figure, ROOT / "docs" / "figures")

    def with_output(example):
        output = next(outputs)
        return example[1] + (output and f"\n```text\n{output}```\n")

    page.write_text(EXAMPLE.sub(with_output, text))


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or WITH_EXAMPLES:
        refresh(page)
