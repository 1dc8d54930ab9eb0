"""Whether what is stored is what a call describes: by its settings, and by its trace's hash."""

from __future__ import annotations

import functools
import importlib.metadata
import re
from collections.abc import Mapping
from pathlib import Path

from cbwk_jax.core.description import Default
from cbwk_jax.core.program_hashes import digest


def are_equal(first: str | None, second: str | None) -> bool:
    """Two descriptions. NumPy 2.3 began to spell a float32 of 1000000.0 as 1e+06."""

    def respelled(text: str | None) -> str | None:
        if text is None or not re.fullmatch(r"[-+\d.e, \[\]]+", text):
            return text
        return re.sub(r"[\d.]+e[-+]\d+|\d+\.\d+", lambda number: repr(float(number[0])), text)

    return respelled(first) == respelled(second)


def differences(stored: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """In words. An option that is newer than the stored description may be left at its default."""
    return [
        f"{key} was {stored.get(key, 'unset')} and is now {now.get(key, 'unset')}"
        for key in {**stored, **now}
        if not are_equal(stored.get(key), now.get(key))
        and (key in stored or not isinstance(now[key], Default))
    ]


@functools.cache
def build() -> str:
    """A hash of the libraries behind a trace. Within one build, another trace means an edit."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    versions = [importlib.metadata.version(name).encode() for name in ("jax", "optax")]
    return digest(b"".join(sources + versions))
