"""The folders, the direction of imports, and what importing the package does."""

import ast
import collections
import graphlib
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import cbwk_jax as cb

ROOT = Path(__file__).parents[1]
# A module may import those of earlier lines. `plots` and `invariants` keep their released paths.
LAYERS = [
    "core",
    "types",
    "lp",
    "storage",
    "data",
    "kernel",
    "engine",
    "envs oracles policies",
    "runners",
    "benchmarks",
    "migrations",
    "sweeps",
    "agent",
    "offline",
    "analysis",
    "plots invariants",
    "cli",
    "__main__",
]
PARTS = "envs", "oracles", "policies"
LEVEL = {name: level for level, line in enumerate(LAYERS) for name in line.split()}
# `auto` brings its own oracle.
ALLOWED = {("policies._auto.rule", "oracles"), ("policies._auto.rule", "oracles._prior")}


def imports():
    """Each module's imports of ours, those inside functions and for type hints included."""
    paths = {
        p: ".".join(p.relative_to(ROOT).with_suffix("").parts[1:])
        for p in ROOT.glob("cbwk_jax/**/*.py")
    }
    modules = {name.removesuffix(".__init__"): path for path, name in paths.items()}
    found = {name: set() for name in modules if name != "__init__"}
    for name, targets in found.items():
        for node in ast.walk(ast.parse(modules[name].read_text())):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("cbwk_jax") for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("cbwk_jax"):
                for alias in node.names:
                    whole = f"{node.module}.{alias.name}".partition(".")[2]
                    targets.add(whole if whole in modules else whole.rpartition(".")[0])
    return found


def test_imports_point_one_way():
    graph = imports()
    assert "engine.round" in graph["runners.scan.blocks"]
    graphlib.TopologicalSorter(graph).prepare()  # raises on a circle
    for source, target in {(s, t) for s in graph for t in graph[s]} - ALLOWED:
        home, away = (name.partition(".")[0] for name in (source, target))
        if home != away:
            assert LEVEL[away] < LEVEL[home] and home != "kernel", (source, target)
            assert home not in ("engine", "runners") or away not in PARTS, source


def test_no_folder_is_a_long_list():
    files = [*ROOT.glob("cbwk_jax/**/*.py"), *ROOT.glob("experiments/**/*.py")]
    sizes = collections.Counter(x.parent for x in [*files, *ROOT.glob("experiments/**/*.md")])
    assert len(sizes) > 30 and [folder for folder, n in sizes.items() if n > 20] == []


def test_no_two_classes_share_a_name():
    text = "".join(path.read_text() for path in ROOT.glob("cbwk_jax/**/*.py"))
    counts = collections.Counter(re.findall(r"^class _?(\w+)", text, re.MULTILINE))
    assert "Estimate" in counts and [name for name, n in counts.items() if n > 1] == []


def test_every_path_in_the_api_reference_imports():
    paths = re.findall(
        r"^::: (cbwk_jax\.\S+)", (ROOT / "docs/reference/api.md").read_text(), re.MULTILINE
    )
    assert all(map(importlib.import_module, paths)) and "cbwk_jax.types" in paths
    members = re.search(r"members: \[(.*)\]", (ROOT / "docs/reference/api.md").read_text())[
        1
    ].split(", ")
    modules = {path.rpartition(".")[2] for path in paths}
    assert {*members, *modules, "__version__"} == {*cb.__all__}
    assert cb.__version__ == importlib.metadata.version("cbwk-jax")


def test_importing_changes_no_setting_and_loads_nothing_heavy():
    script = """
import os, sys, jax, jax._src.xla_bridge as bridge
before, environment = dict(jax.config.values), dict(os.environ)
import cbwk_jax as cb
assert all(jax.config.values[key] == value for key, value in before.items())
assert environment == dict(os.environ) and not bridge.backends_are_initialized()
heavy = {"chex", "llvmlite", "matplotlib", "optax", "pandas", "pyarrow", "scipy.stats", "xarray"}
heavy |= {"psycopg"}
assert not heavy & set(sys.modules)
assert cb.use_all_cores() == len(jax.devices("cpu")) == cb.use_all_cores()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
