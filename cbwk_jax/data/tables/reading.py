"""Reading named columns from CSV, JSON Lines or Parquet, with rows numbered as an editor would."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cbwk_jax.core.lazy import pd
from cbwk_jax.data.tables import csv_files
from cbwk_jax.data.tables.conversion import flattened
from cbwk_jax.data.tables.headers import positions
from cbwk_jax.storage.events import KIND

_COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_RELEASED_LINE = r'^\{"id": \d+, "arm": .*, "available": \{'


def _text(path: Path, encoding: str | None) -> str:
    import pyarrow as pa
    import webencodings

    try:
        with pa.input_stream(path, _COMPRESSED.get(path.suffix.lower())) as file:
            data = file.read()
    except OSError as error:
        raise OSError(f"could not read {path}: {error}") from None
    try:
        if encoding:
            return data.decode(encoding).removeprefix("\ufeff")
        return webencodings.decode(data, "utf-8", "strict")[0]
    except (UnicodeError, LookupError):
        raise ValueError(
            f"{path} is not {encoding or 'UTF-8'} text; set --encoding (such as cp1252), "
            "or save it as CSV UTF-8"
        ) from None


def _is_torn(line: str, text: str) -> bool:
    """Whether this line is incomplete because an agent was stopped while writing it."""
    start, line = f'{{"{KIND}": "', line.strip("\0")
    if start.startswith(line[: len(start)]):
        return start in text and line.count(start) < 2
    is_last = text.rstrip("\0").endswith(line) or f"{line}\n{start}" in text
    is_released = bool(re.search(_RELEASED_LINE, text[:99999]))
    return is_last and is_released and '{"id": '.startswith(line[:7])


def records(path: Path, encoding: str | None) -> dict[int, dict[str, Any]]:
    """The objects of a JSON Lines file by line number, or those of a JSON list by position."""
    text = _text(path, encoding)
    is_list, records = text.lstrip().startswith("["), dict[int, Any]()
    for number, line in enumerate([text] if is_list else text.split("\n"), 1):
        try:
            records |= {number: json.loads(line)} if line.strip() else {}
        except json.JSONDecodeError as error:
            if not is_list and _is_torn(line, text):
                continue
            place = f"line {number + error.lineno - 1}"
            raise ValueError(f"{path}, {place} is not JSON: {error.msg}") from None
    records = dict(enumerate(records[1], 1)) if is_list else records
    for number in (n for n, record in records.items() if not isinstance(record, dict)):
        raise ValueError(f"{path}, row {number} is not an object with named fields")
    if not records:
        raise ValueError(f"{path} is empty")
    return records


def _kind(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def holds_records(path: Path) -> bool:
    return path.is_file() and _kind(path) in (".jsonl", ".ndjson", ".json")


def named_columns(
    path: Any,
    frame: pd.DataFrame,
    wanted: Sequence[str],
    optional: Sequence[str] = (),
    keep_others: bool = False,
) -> pd.DataFrame:
    frame = flattened(frame, wanted)
    places = positions(path, frame.columns, wanted, optional, keep_others)
    return frame.iloc[:, list(places.values())].set_axis(list(places), axis=1)


def read_columns(
    path: Path,
    names: Sequence[str],
    numbers: Sequence[str],
    *,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    optional: Sequence[str] = (),
    keep_others: bool = False,
) -> pd.DataFrame:
    """Read the text columns `names` and the possibly numeric `numbers`, under those names."""
    if not path.is_file():
        raise FileNotFoundError(f"FILE {str(path)!r} is not a file")
    wanted = list(dict.fromkeys([*names, *numbers]))
    if _kind(path) in (".parquet", ".pq"):
        frame = pd.read_parquet(path)
        frame = frame.reset_index(drop=frame.index.names == [None], allow_duplicates=True)
        frame = frame.set_axis(frame.index + 1)
    elif holds_records(path):
        frame = pd.DataFrame(list((found := records(path, encoding)).values()), list(found))
    else:
        text = _text(path, encoding)
        frame, separator = csv_files.columns(path, text, wanted, optional, separator, keep_others)
        if numbers := [name for name in dict.fromkeys(numbers) if name in frame]:
            converted = csv_files.with_decimal_points(path, frame[numbers], separator, decimal)
            frame[numbers], frame.attrs["decimal"] = converted
        return frame
    return named_columns(path, frame, wanted, optional, keep_others)
