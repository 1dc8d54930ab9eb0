"""Comparing a stored sweep or agent with a call: by its settings, and by the library's build."""

from __future__ import annotations

import functools
import importlib.metadata
import re
from collections.abc import Mapping
from pathlib import Path

from cbwk_jax.core.description import Default
from cbwk_jax.core.program_hashes import digest


def are_equal(first: str | None, second: str | None) -> bool:
    """Compare two described values. NumPy spells 1000000.0 as 1e+06 in some versions only."""

    def respelled(text: str | None) -> str | None:
        if text is None or not re.fullmatch(r"[-+\d.e, \[\]]+", text):
            return text
        return re.sub(r"[\d.]+e[-+]\d+|\d+\.\d+", lambda number: repr(float(number[0])), text)

    return respelled(first) == respelled(second)


def differences(stored: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A phrase for each changed setting. An option that `stored` lacks may be at its default."""
    return [
        f"{key} was {stored.get(key, 'unset')} and is now {now.get(key, 'unset')}"
        for key in {**stored, **now}
        if not are_equal(stored.get(key), now.get(key))
        and (key in stored or not isinstance(now[key], Default))
    ]


@functools.cache
def build() -> str:
    """A hash of this package and the versions of JAX and optax, all of which shape a trace."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    versions = [importlib.metadata.version(name).encode() for name in ("jax", "optax")]
    return digest(b"".join(sources + versions))
