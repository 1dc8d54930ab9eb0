"""The named columns of a CSV, JSON Lines or Parquet file, with rows numbered as people see them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cbwk_jax.data import _csv
from cbwk_jax.data._columns import flattened
from cbwk_jax.data._header import positions

if TYPE_CHECKING:
    import pandas as pd

_COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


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


def _records(path: Path, text: str) -> pd.DataFrame:
    """One object on each line, numbered by line; or one list of them."""
    import pandas as pd

    is_list, records = text.lstrip().startswith("["), dict[int, Any]()
    for number, line in enumerate([text] if is_list else text.split("\n"), 1):
        try:
            records |= {number: json.loads(line)} if line.strip() else {}
        except json.JSONDecodeError as error:
            place = f"line {number + error.lineno - 1}"
            raise ValueError(f"{path}, {place} is not JSON: {error.msg}") from None
    records = dict(enumerate(records[1], 1)) if is_list else records
    for number in (n for n, record in records.items() if not isinstance(record, dict)):
        raise ValueError(f"{path}, row {number} is not an object with named fields")
    if not records:
        raise ValueError(f"{path} is empty")
    return pd.DataFrame(list(records.values()), list(records))


def read_columns(
    path: Path,
    names: Sequence[str],
    numbers: Sequence[str],
    *,
    separator: str | None,
    decimal: str | None,
    encoding: str | None,
    optional: Sequence[str] = (),
) -> pd.DataFrame:
    """Columns of `names`, and of what may be `numbers`, under the names that were asked for."""
    import pandas as pd

    if not path.is_file():
        raise FileNotFoundError(f"FILE {str(path)!r} is not a file")
    wanted = list(dict.fromkeys([*names, *numbers]))
    kind = (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()
    if kind in (".parquet", ".pq"):
        frame = pd.read_parquet(path)
        frame = frame.reset_index(drop=frame.index.names == [None], allow_duplicates=True)
        frame = frame.set_axis(frame.index + 1)
    elif kind in (".jsonl", ".ndjson", ".json"):
        frame = _records(path, _text(path, encoding))
    else:
        frame, separator = _csv.columns(path, _text(path, encoding), wanted, optional, separator)
        numbers = list(dict.fromkeys(numbers))
        frame[numbers], mark = _csv.with_decimal_points(path, frame[numbers], separator, decimal)
        frame.attrs["decimal"] = mark
        return frame
    frame = flattened(frame, wanted)
    places = positions(path, frame.columns, wanted, optional)
    return frame.iloc[:, list(places.values())].set_axis(list(places), axis=1)
