"""An agent's events as lines of JSON, and the recovery of those that came after a save."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cbwk_jax.agent import replay
from cbwk_jax.agent.journal import Journal, Now, start_event
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.data.events import KIND, Event, as_line, as_written, from_line


def checked_log(log: Any) -> Path:
    """A log that cannot be written fails before any long work."""
    path = Path(log).expanduser()
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        raise ValueError(f"log must be a file whose name ends in .jsonl, got {str(path)!r}")
    with path.open("a"):
        return path.absolute()


def _later_lines(path: Path, agent: str, number: int) -> Iterator[dict[str, Any]]:
    """This agent's whole lines, from the one with this number if the file has it."""
    if not (path.is_file() and path.stat().st_size):
        return
    own = f'"agent": "{agent}", "number": '.encode()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        place = text.rfind(own + b"%d," % number)
        if (place := text.find(own) if place < 0 else place) < 0:
            return
        text.seek(text.rfind(b"\n", 0, place) + 1)
        for line in iter(text.readline, b""):
            with contextlib.suppress(ValueError):  # a torn line
                if own in line:
                    yield json.loads(line)


def recover(rounds: Rounds, path: Path, agent: str, number: int) -> int:
    """Apply the events after this `number`, and return that of the last."""
    for line in _later_lines(path, agent, number):
        if line["number"] > number + 1:
            raise ValueError(
                f"{path} lacks this agent's events {number + 1} to {line['number'] - 1}, so its "
                "spending cannot be recovered; if the log was rotated, join its parts in order"
            )
        if line["number"] > number:
            with as_written(path):
                replay.apply(rounds, from_line(line))
            number += 1
    return number


class LogFile(Journal):
    """The file is opened for each call, so it can be rotated. Lines that could not be written
    are kept, and no later call goes ahead until they have been."""

    events: list[Event]

    def __init__(
        self,
        rounds: Rounds,
        now: Now,
        path: Path,
        agent: str,
        number: int,
        earlier: Sequence[Event],
    ) -> None:
        super().__init__(now)
        self.rounds, self._path, self._agent, self._number = rounds, path, agent, number
        self.events, self._unwritten = [start_event(rounds.config, now()), *earlier], b""
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            if file.read() not in (b"", b"\n"):  # the last line is torn
                self._unwritten = b"\n"
        self._write()

    def _write(self) -> None:
        for event in self.events:
            self._number += 1
            own = {KIND: event.kind, "agent": self._agent, "number": self._number}
            line = json.dumps(
                own | as_line(event, self.rounds.config.spec), default=np.ndarray.tolist
            )
            self._unwritten += line.encode() + b"\n"
        self.events.clear()
        if not self._unwritten:
            return
        try:
            with self._path.open("ab", buffering=0) as file:
                while self._unwritten:
                    self._unwritten = self._unwritten[file.write(self._unwritten) :]
        except OSError as error:
            raise OSError(error.errno, f"could not write {self._path}: {error.strerror}") from None

    def __enter__(self) -> Rounds:
        rounds = super().__enter__()
        try:
            self._write()
        except BaseException:
            self._lock.release()
            raise
        return rounds

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        try:
            self._write()
        finally:
            self._lock.release()

    def position(self) -> dict[str, Any]:
        return {"agent": self._agent, "number": self._number, "path": str(self._path)}
