"""Run the notebooks at full size and store their outputs, which the manual's site shows."""

import sys
import tempfile
import time
from pathlib import Path

import nbclient
import nbformat

HERE = Path(__file__).resolve().parent


def refresh(path):
    with tempfile.TemporaryDirectory() as top:
        folder = Path(top, "checkout", "notebooks")  # so that ../../shared leads to the data
        folder.mkdir(parents=True)
        Path(top, "shared").symlink_to(HERE.parents[1] / "shared")
        notebook = nbclient.execute(nbformat.read(path, 4), cwd=folder, record_timing=False)
    notebook.metadata.pop("language_info", None)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        # Progress bars and warnings name this machine's paths, and HTML only repeats the text.
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        for output in cell.outputs:
            output.get("data", {}).pop("text/html", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sorted(HERE.glob("*.ipynb"))):
        start = time.monotonic()
        refresh(path)
        print(f"{path.name}: {time.monotonic() - start:.0f} s", flush=True)
