"""Telling a file's path from a database's address. No error here repeats an address, since it may
hold a password."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

_KEYWORDS = "host|hostaddr|port|dbname|database|user|password|service|server|data source"
_PAIRS = re.compile(rf"""([^/\\]*[\s;'"])?({_KEYWORDS})\s*=""", re.IGNORECASE)
_OTHER_ADDRESS = re.compile(
    r"""
    .*\w\w:(/|$)              # a URL, in which a Path has made one slash of two
    | (file:|:memory:)        # SQLite's special names
    | [^/\\]*:(?![/\\]).*@    # user:password@host
    | [\w.-]{2,}:\d+(/|$)     # host:port/database
    """,
    re.VERBOSE | re.DOTALL,
)
_POSTGRESQL_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://(.*?)(\?[a-z_]+=.*)?", re.DOTALL)
_SQLITE_URL = re.compile(r"sqlite(?:\+\w+)?:///([^?]+).*")
STORES = "a file's path, or a str like postgresql://user@host/database or 'host=... dbname=...'"


def is_address(place: Any) -> bool:
    """Whether it reads like a connection string, and so must never become a file."""
    text = os.fspath(place) if isinstance(place, str | os.PathLike) else ""
    return bool(_PAIRS.match(text) or _OTHER_ADDRESS.match(text))


def checked_path(name: str, place: Any) -> Path:
    if not isinstance(place, str | os.PathLike):
        raise TypeError(f"{name} must be a file's path, got a {type(place).__name__}")
    if is_address(place):
        raise ValueError(
            f"{name} must be a file's path, and this reads like a database's address; a database "
            "is given as store=. For a file of such a name, give its absolute path"
        )
    return Path(place).expanduser()


def _as_libpq_reads_it(rest: str, query: str) -> str:
    """Percent-encode the login, so that a password may hold any character up to the last @."""
    login, at, server = rest.rpartition("@")
    login = ":".join(quote(unquote(part), safe="") for part in login.split(":", 1))
    return f"postgresql://{login}{at}{server}{query}"


def checked_store(place: Any) -> Path | str:
    """Return the path of a SQLite file, or a connection string for PostgreSQL."""
    if not isinstance(place, str | os.PathLike):
        raise TypeError(f"store must be {STORES}, got a {type(place).__name__}")
    if isinstance(place, str):
        if url := _POSTGRESQL_URL.fullmatch(place.strip()):
            return _as_libpq_reads_it(*url.groups(""))
        if _PAIRS.match(place):
            return place
        if url := _SQLITE_URL.fullmatch(place):
            place = url[1]
    if not is_address(place):
        return Path(place).expanduser().absolute()
    if re.search("[:=]memory", os.fspath(place)):
        raise ValueError("a store cannot be in memory; for an agent in memory, leave store out")
    scheme = re.match(r"(\w+)(\+\w+)?://", os.fspath(place))
    raise ValueError(f"store must be {STORES}" + (f", got one for {scheme[1]!r}" if scheme else ""))
