"""Finding the requested columns in a file's header."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any


class ColumnError(ValueError):
    """A column is missing or ambiguous. The arguments are the cause and advice for `cbwk run`."""

    def __str__(self) -> str:
        return "; ".join(self.args)


def key(name: Any) -> str:
    return unicodedata.normalize("NFC", str(name)).strip().casefold()


def positions(
    path: Path,
    header: Sequence[Any],
    wanted: Sequence[str],
    optional: Sequence[str],
    keep_others: bool,
) -> dict[str, int]:
    """Each wanted column's position: by its exact name, or else ignoring case and outer spaces.

    With `keep_others`, the other columns follow, except those whose names are blank or repeated.
    """
    places = {}
    for name in wanted:
        found = [i for i, cell in enumerate(header) if cell == name]
        found = found or [i for i, cell in enumerate(header) if key(cell) == key(name)]
        if len(found) == 1:
            places[name] = found[0]
        elif found or name not in optional:
            raise ColumnError(
                f"{path} has {len(found)} columns named {name!r}, among {str(list(header))[:300]}",
                "name columns with --context, --arm, --reward, --costs and --features. If each arm "
                "has its own columns, list them with --arms; give one price each with --prices",
            )
    if keep_others:
        names, taken = [str(cell).strip() for cell in header], set(places.values())
        for i, name in enumerate(names):
            if name and i not in taken and names.count(name) == 1:
                places.setdefault(name, i)
    return places
