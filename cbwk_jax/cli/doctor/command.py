"""Say what this machine will run, check each engine against float64, and time it."""

from __future__ import annotations

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cbwk_jax.cli import output
from cbwk_jax.core import checks
from cbwk_jax.core.files import written_whole

DEFAULT_FILE = Path("cbwk-doctor.json")
_LONGEST_STEP = 0.4  # of the whole time
_PACKAGES = Path(__file__).parents[3]  # from here `-m` finds this copy, installed or not


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--full", action="store_true", help="add the paper's experiment, a resume and layouts")
    add("--out", type=Path, help=f"the JSON file to write; with --full, None is {DEFAULT_FILE}")
    add("--overwrite", action="store_true", help="replace an earlier file")
    add("--data", type=Path, help="an MSLR file for the paper's experiment; None is a stand-in")
    add("--minutes", type=float, default=7.8, help="when to stop, whatever is left")


def _last_line(output: str) -> Any:
    return json.loads(output.splitlines()[-1])


@dataclass(frozen=True)
class Step:
    """A step has its own process, so a crash or a hang stops no other. Only it uses a device."""

    name: str
    arguments: Sequence[str]
    findings: Callable[[str], Any] = _last_line


def _probe(name: str, step: str, *arguments: str) -> Step:
    return Step(name, ["-m", "cbwk_jax.cli.doctor.probes", step, *arguments])


def _paper(engine: str, folder: Path, data: Path | None) -> Step:
    def rewards(_: str) -> dict[str, Any]:
        with (folder / "summary.csv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        if any(float(row.get("flagged") or 0) for row in rows):
            raise ValueError("some trials went non-finite")
        means = {f"{row['policy']} at {row['budget']}": float(row["reward"]) for row in rows}
        return {"data": rows[0]["data"], "mean_reward": means}

    options = ["--engine", engine, "--out", str(folder), *(["--data", str(data)] if data else [])]
    return Step(f"paper, {engine}", ["-m", "cbwk_jax", "paper", *options], rewards)


def steps(engines: list[str], is_full: bool, work: Path, data: Path | None) -> Iterator[Step]:
    """The most informative steps come first, in case time runs out."""
    yield from (_probe(f"float64 replay, {e}", "check", e) for e in engines)
    yield from (_probe(f"reference job, {e}", "speed", e) for e in engines)
    if is_full:
        yield from (_probe(f"float64 replay with refits, {e}", "check_refits", e) for e in engines)
        for engine in engines:
            yield _probe(f"stored sweep, {engine}", "store", engine, str(work / engine))
            yield _probe(f"resume, {engine}", "resume", engine, str(work / engine))
        yield from (_paper(e, work / f"paper-{e}", data) for e in engines)
        yield from (_probe(f"block sizes and layouts, {e}", "blocks", e) for e in engines)


def attempt(step: Step, seconds: float) -> dict[str, Any]:
    began, result = time.monotonic(), dict[str, Any](step=step.name, passed=False)
    if seconds < 1:
        return result | {"error": "no time was left", "seconds": 0}
    try:
        done = subprocess.run(
            [sys.executable, *step.arguments],
            cwd=_PACKAGES,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
        if done.returncode:
            lines = done.stderr.strip().splitlines() or ["it printed nothing"]
            result |= {"error": f"{lines[-1]} (exit {done.returncode})", "output": lines[-40:]}
        else:
            result |= {"findings": step.findings(done.stdout), "passed": True}
    except subprocess.TimeoutExpired:
        result["error"] = f"it was stopped after {seconds:.0f} s"
    except (OSError, ValueError, LookupError) as error:
        result["error"] = str(error)
    return result | {"seconds": round(time.monotonic() - began, 1)}


def run_steps(is_full: bool, seconds: float, data: Path | None) -> Iterator[dict[str, Any]]:
    """Each step's result, all within `seconds`."""
    deadline = time.monotonic() + seconds

    def run(step: Step) -> dict[str, Any]:
        return attempt(step, min(deadline - time.monotonic(), _LONGEST_STEP * seconds))

    yield (first := run(_probe("setup", "setup")))
    engines = first.get("findings", {}).get("engines", ["scan", "kernel"])
    with tempfile.TemporaryDirectory(prefix="cbwk-doctor-") as work:
        yield from map(run, steps(engines, is_full, Path(work), data))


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
