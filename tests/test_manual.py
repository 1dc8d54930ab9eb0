"""The manual's examples and the notebooks run as written."""

import re
import runpy
import shlex
from pathlib import Path

import nbformat
import pytest
from matplotlib import pyplot

from cbwk_jax.cli import parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """In this process, since a new one would spend most of its time importing and compiling."""
    monkeypatch.chdir(tmp_path)

    def run(parts):
        (tmp_path / "example.py").write_text("\n".join(parts))
        return runpy.run_path("example.py", run_name="__main__")

    yield run
    pyplot.close("all")


@pytest.mark.filterwarnings("ignore:tune chose the edge")
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_run(page, run_script):
    assert "cb" in run_script(blocks(page, "python"))


def test_every_cbwk_command_in_the_manual_parses():
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    commands = re.findall(r"^cbwk (.*)", text, re.MULTILINE)
    assert len(commands) >= 3
    assert all(parser().parse_args(shlex.split(line, comments=True)).command for line in commands)


@pytest.mark.filterwarnings("ignore:tune chose the edge")
@pytest.mark.thorough(path=sorted(ROOT.glob("notebooks/[34679]_*.ipynb")))  # like the manual's
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_notebooks_run_without_real_data(path, run_script, monkeypatch, capsys):
    monkeypatch.setenv("CBWK_QUICK", "1")
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    run_script(cell.source for cell in cells)
    assert ("STAND-IN" in capsys.readouterr().out) == ("DATA = " in path.read_text())
    stored = str([cell.outputs for cell in cells])
    assert "reward" in stored and "stderr" not in stored  # `make notebooks` stores them
