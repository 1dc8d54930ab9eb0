"""The disk cache of compiled kernels, keyed by a hash of everything that they depend on."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cbwk_jax.kernel.graph import Body, Graph

MOST_BYTES = 2**27  # thousands of kernels


def graph_hash(graph: Graph) -> str:
    """A hash of every operation and constant, which is all that a kernel takes from its program."""
    places = {x: i for i, x in enumerate(graph.nodes)}
    bodies: dict[Body, int] = {}

    def parts(body: Body) -> Any:
        return [[places[x] for x in each] for each in (body.starts, body.ends)]

    found = hashlib.sha256(repr(parts(graph.main)).encode())
    for x in graph.nodes:
        detail = parts(x.detail) if x.kind == "loop" else x.detail
        detail = hashlib.sha256(detail).hexdigest() if x.kind == "const" else detail
        body, args = bodies.setdefault(x.body, len(bodies)), [places[arg] for arg in x.args]
        found.update(repr((x.kind, x.shape, x.dtype.str, args, detail, body)).encode())
    return found.hexdigest()


@functools.cache
def _compiler_hash() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def cached(recipe: tuple[Any, ...], make: Callable[[], bytes]) -> bytes:
    """The result of `make()`, cached. An entry has a checksum, so a damaged one is made again."""
    key = hashlib.sha256(repr((_compiler_hash(), *recipe)).encode()).digest()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(caches, "cbwk-jax", "kernels", key.hex()[:32])

    def seal(code: bytes) -> bytes:
        return hashlib.sha256(key + code).digest()

    with contextlib.suppress(OSError), path.open("rb") as file:
        status, stamp, code = os.fstat(file.fileno()), file.read(32), file.read()
        only_ours = status.st_uid == os.getuid() and not status.st_mode & 0o022
        if only_ours and stamp == seal(code):
            with contextlib.suppress(OSError):
                os.utime(path)
            return code
    code = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with open(path, "xb", opener=functools.partial(os.open, mode=0o600)) as entry:
            entry.write(seal(code) + code)
        _drop_least_recent(path.parent)
    return code


def _drop_least_recent(folder: Path) -> None:
    entries = [(entry.stat(), entry) for entry in folder.glob("[0-9a-f]" * 32)]
    room = MOST_BYTES
    for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            entry.unlink(missing_ok=True)
