"""The `cbwk` command."""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import jax

from cbwk_jax.cli import evaluate, paper, report, run
from cbwk_jax.cli.doctor import command as doctor
from cbwk_jax.core.machine import cache_folder
from cbwk_jax.core.version import VERSION


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="cbwk", description="Simulate contextual bandits with knapsacks.")
    top.add_argument("--version", action="version", version=VERSION)
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    modules = {"paper": paper, "run": run, "report": report, "evaluate": evaluate, "doctor": doctor}
    for name, module in modules.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(command=module.main, simulates=module in (paper, run))
    return top


def _set_up_jax() -> None:
    # On some CPUs XLA warns of SIGILL when it loads from its cache. The kernel has its own.
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.default_backend() != "cpu":
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_compilation_cache_max_size", 2**30)


def dispatch(argv: Sequence[str] | None = None, *, owns_process: bool = False) -> int:
    """Run a command, with any error or warning as one line."""
    arguments = parser().parse_args(argv, argparse.Namespace(owns_process=owns_process))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"cbwk: {message}", file=sys.stderr)  # type: ignore[misc, assignment]
            if owns_process and arguments.simulates:
                _set_up_jax()
            arguments.command(arguments)
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        print(f"cbwk: error: {' '.join(str(error).split()) or 'out of memory'}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("cbwk: interrupted", file=sys.stderr)
        return 130
    return 0


def main() -> int:
    """The entry point, which may change global settings because the process is its own."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack a letter of some name
        sys.stdout.reconfigure(errors="backslashreplace")
    # Tracing and drawing make many objects and little garbage, and none need be freed at the end.
    gc.set_threshold(200_000, 20, 1000)
    atexit.register(gc.freeze)
    return dispatch(owns_process=True)
