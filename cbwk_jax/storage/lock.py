"""The lock that gives a folder one writer at a time. A killed job does not keep it."""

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
    """Take `flock`, which ends with its process, or else a lease, which lapses unless renewed."""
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
    """Yields a check to call before each write, because a suspended job can lose its lease."""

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
