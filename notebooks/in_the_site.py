"""A hook for MkDocs, which adds each notebook to the site with its stored outputs."""

from pathlib import Path

from mkdocs.structure.files import File
from nbconvert import MarkdownExporter

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"), key=lambda x: int(x.name.split("_")[0]))


def on_config(config):
    config.nav.append({"Notebooks": [f"notebooks/{path.stem}.md" for path in NOTEBOOKS]})


def on_files(files, config):
    for path in NOTEBOOKS:
        page, resources = MarkdownExporter().from_filename(str(path), {"unique_key": path.stem})
        for name, content in {f"{path.stem}.md": page, **resources["outputs"]}.items():
            files.append(File.generated(config, f"notebooks/{name}", content=content))
