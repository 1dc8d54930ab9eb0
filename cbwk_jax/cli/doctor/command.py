"""Say what this machine will run, check each engine against float64, and time it."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from cbwk_jax.cli import output
from cbwk_jax.cli.doctor.isolation import run_steps
from cbwk_jax.core import checks
from cbwk_jax.core.files import written_whole

DEFAULT_FILE = Path("cbwk-doctor.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--full", action="store_true", help="add the paper's experiment, a resume and layouts")
    add("--out", type=Path, help=f"the JSON file to write; with --full, None is {DEFAULT_FILE}")
    add("--overwrite", action="store_true", help="replace an earlier file")
    add("--data", type=Path, help="an MSLR file for the paper's experiment; None is a stand-in")
    add("--minutes", type=float, default=7.8, help="when to stop, whatever is left")


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{name}: {number}" for name, number in value.items()]
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def main(options: argparse.Namespace) -> None:
    seconds = 60 * float(checks.number("--minutes", options.minutes, above=0, at_most=10**4))
    path = options.out or (DEFAULT_FILE if options.full else None)
    data = options.data and options.data.resolve(strict=True)
    if path and path.is_dir():
        raise ValueError(f"--out {path} is a folder; name a file")
    if path:
        output.claim(path.parent, [path.name], options.overwrite)
        path.parent.mkdir(parents=True, exist_ok=True)

    results = []
    for result in run_steps(options.full, seconds, data):
        results.append(result)
        verdict = "passed" if result["passed"] else f"FAILED: {result['error']}"
        print(f"{result['step']} ({result['seconds']} s): {verdict}", flush=True)
        for key, value in result.get("findings", {}).items():
            if text := _in_words(value):
                print(f"    {key}: {text}", flush=True)
        if path:  # after every step, so that a job that is cut off leaves what it found
            with written_whole(path) as file:
                file.write(json.dumps({"steps": results}, indent=1).encode())
    if path:
        print(f"Wrote {path}")
    if failed := [result["step"] for result in results if not result["passed"]]:
        raise RuntimeError(f"{len(failed)} of {len(results)} steps failed: {'; '.join(failed)}")
