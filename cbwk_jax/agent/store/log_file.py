"""The journal that appends events to a file of JSON lines, and recovering an agent from it."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.agent.store import effects
from cbwk_jax.agent.store.journal import Journal, Now, start_event
from cbwk_jax.core.files import sync_folder
from cbwk_jax.storage.events import KIND, Event, as_line, as_written, from_line
from cbwk_jax.storage.places import checked_path

_AGENT = b'"agent": "'


def checked_log(log: Any) -> Path:
    """Check the name and create the file, so that an unwritable log fails before any compiling."""
    path = checked_path("log", log)
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        raise ValueError(f"log must be a file whose name ends in .jsonl, got {str(path)!r}")
    with path.open("a"):
        return path.absolute()


def _marker(log: Path) -> Path:
    """A file that outlasts a rotation, with the token and the number of the log's last event.

    It is hidden, so that `mv log*` leaves it behind.
    """
    return log.with_name(f".{log.name}.used")


def _is_marked(log: Path) -> bool:
    return _marker(log).is_file() and _marker(log).stat().st_size > 0


def _later_lines(path: Path, agent: str, number: int) -> Iterator[dict[str, Any]]:
    """This agent's whole lines, from the one with this `number`, or else from its first."""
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


def latest_start(path: Path) -> dict[str, Any] | None:
    """The first line of the agent that wrote the last whole line, or None if the log is unused."""
    if not path.stat().st_size:
        if _is_marked(path):
            raise ValueError(
                f"{path} is empty, but an agent has written to it, and a new one would spend the "
                "budget again. Carry on with Agent.load(saved, policy, log=...), or for a new "
                f"agent delete {_marker(path)}"
            )
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n") + 1 or len(text)
        place = text.rfind(_AGENT, 0, end)
        agent = "" if place < 0 else text[place + len(_AGENT) : end].partition(b'"')[0].decode()
    first = next(_later_lines(path, agent, 0), {})
    if first.get(KIND) != "start" or first["number"] != 1 or first.get("round"):
        raise ValueError(
            f"{path} does not hold its agent from the beginning, and a new one would spend the "
            "budget again. Carry on with Agent.load(saved, policy, log=...), or name another log"
        )
    return first


def _refuse_gap(path: Path, recovered: int, written: int) -> None:
    if written > recovered:
        raise ValueError(
            f"{path} lacks this agent's events {recovered + 1} to {written}, so its spending "
            "cannot be recovered; if the log was rotated, join its parts in order, or use "
            "Agent.load with a later save"
        )


def check_rotation(path: Path, position: dict[str, Any]) -> None:
    """Raise if a rotation took all the agent's lines, and some of them came after `position`.

    While any line remains, `recover` finds the gaps. The marker is not trusted then, since after a
    power cut it may be ahead of the log.
    """
    try:
        agent, number = _marker(path).read_text().split()[:2]
        written = int(number)
    except (OSError, ValueError):  # the marker is missing, empty or damaged
        return
    if agent == position["agent"] and not any(_later_lines(path, agent, position["number"])):
        _refuse_gap(path, position["number"], written)


def recover(rounds: Rounds, path: Path, position: dict[str, Any]) -> list[Event]:
    """Apply the events after `position`, advance it, and return those that may change settings."""
    changes = []
    with as_written(path):
        for line in _later_lines(path, position["agent"], position["number"]):
            if line["number"] <= position["number"]:
                continue
            _refuse_gap(path, position["number"], line["number"] - 1)
            effects.apply(rounds, event := from_line(line))
            position["number"] += 1
            if event.id is None and event.kind not in ("refusal", "start"):
                changes.append(event)
    return changes


class LogFile(Journal):
    """A journal that opens its file anew for each call, so that the file can be rotated.

    Lines that could not be written are kept, and no later call proceeds until they are written.
    `size` is the file's size before it was read. Any growth that this journal did not cause means
    that there is a second writer.
    """

    events: list[Event]

    def __init__(
        self,
        rounds: Rounds,
        now: Now,
        path: Path,
        position: dict[str, Any],
        size: int,
        full_sync: bool,
        earlier: Sequence[Event] = (),
    ) -> None:
        super().__init__(now, rounds)
        self._path, self._size, self._full_sync = path, size, full_sync
        self._agent, self._number = position["agent"], position["number"]
        was_marked = _is_marked(path)
        self._marked = self._number if was_marked else 0
        self.events, self._unwritten, self._separator = [], b"", b""
        with path.open("rb") as file:
            file.seek(max(size - 1, 0))
            if file.read(1) not in (b"", b"\n"):  # the last line is torn
                self._separator = b"\n"
        # A process that only inspects a running agent must not write, so these wait for an event.
        self._first = [start_event(rounds, now()), *earlier]
        if not (self._number and size):
            with self:
                self.events, self._first = self._first, []
        if not was_marked:
            self._mark()
            sync_folder(path.parent)

    def _check_alone(self) -> None:
        try:
            size = self._path.stat().st_size
        except FileNotFoundError:
            size = 0
        if size > self._size:
            raise RuntimeError(
                f"another agent writes to {self._path}, and each would spend the whole budget; "
                "give workers a store= to share"
            )
        self._size = size

    def _write(self) -> None:
        if self.events:
            self.events[:0], self._first = self._first, []
            self._unwritten, self._separator = self._unwritten + self._separator, b""
        for event in self.events:
            self._number += 1
            own = {KIND: event.kind, "agent": self._agent, "number": self._number}
            line = json.dumps(
                own | as_line(event, self.rounds.config.spec), default=np.ndarray.tolist
            )
            self._unwritten += line.encode() + b"\n"
        self.events.clear()
        if self._unwritten:
            self._append()
        self._mark()

    def _append(self) -> None:
        try:
            with self._path.open("ab", buffering=0) as file:
                if self._full_sync and not self._size:
                    sync_folder(self._path.parent)
                while self._unwritten:
                    written = file.write(self._unwritten)
                    self._unwritten, self._size = self._unwritten[written:], self._size + written
                if self._full_sync:
                    os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, f"could not write {self._path}: {error.strerror}") from None

    def _mark(self) -> None:
        """Overwrite the marker in place, so that it is never empty."""
        if self._marked == self._number:
            return
        marker = _marker(self._path)
        try:
            with open(os.open(marker, os.O_WRONLY | os.O_CREAT, 0o666), "wb", 0) as file:
                file.write(f"{self._agent} {self._number}\n".encode())
        except OSError as error:
            raise OSError(error.errno, f"could not write {marker}: {error.strerror}") from None
        self._marked = self._number

    def __enter__(self) -> Rounds:
        rounds = super().__enter__()
        try:
            self._check_alone()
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
