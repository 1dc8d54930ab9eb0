"""The manual's examples and the notebooks run as written."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from cbwk_jax.cli import parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_every_cbwk_command_in_the_manual_parses():
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    commands = re.findall(r"^cbwk (.*)", text, re.MULTILINE)
    assert len(commands) >= 3
    assert all(parser().parse_args(shlex.split(line, comments=True)).command for line in commands)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_notebooks_run_without_real_data(path, tmp_path, monkeypatch):
    monkeypatch.setenv("CBWK_QUICK", "1")
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbclient.execute(
        nbformat.read(path, 4), cwd=tmp_path, timeout=300, startup_timeout=120
    )
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    assert "reward" in outputs
    assert ("STAND-IN" in outputs) == ("DATA = " in path.read_text())
    stored = str([cell.get("outputs") for cell in nbformat.read(path, 4).cells])
    assert "reward" in stored and "stderr" not in stored  # `make notebooks` stores them
