"""Being a folder's one writer, in a way that a killed job cannot hold on to."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

LEASE_SECONDS = 10.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def busy(folder: Path) -> RuntimeError:
    return RuntimeError(f"another sweep is writing to {folder}; wait for it to end")


def _acquire(folder: Path) -> Any:
    """The system frees `flock` when its process dies. A lease lapses unless it is renewed."""
    import filelock

    try:
        return filelock.FileLock(folder / ".lock", fallback_to_soft=False).acquire(blocking=False)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    lease = filelock.SoftFileLease(folder / ".lease", lease_duration=LEASE_SECONDS)
    return lease.acquire(timeout=1.5 * LEASE_SECONDS)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[Callable[[], None]]:
    """It gives a function to call before each write, since a suspended job can lose its lease."""

    def check() -> None:
        if getattr(lock, "compromise", None):
            raise busy(folder)

    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = _acquire(folder)
    except TimeoutError:
        raise busy(folder) from None
    except OSError as error:
        raise OSError(error.errno, f"cannot add trials to {folder}: {error.strerror}") from error
    with held as lock:
        yield check
