"""Parsing rows of `label qid:ID index:value ... # comment` with Arrow, one piece at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbwk_jax.data.ranking.sources import MAX_FEATURE_INDEX, MAX_LINE_LENGTH, ParsedRows, Piece

_FORM = "rows are UTF-8 text like '2 qid:7 1:0.5 2:3'"


@dataclass(frozen=True)
class _Words:
    """Strings with the line number of each, for error messages."""

    name: str
    text: Any
    lines: np.ndarray
    may_have_hex: bool = True

    def refuse(self, i: int, fault: str) -> NoReturn:
        shown = self.text[int(i)].as_py()[:40]
        raise ValueError(f"{self.name}, line {self.lines[i]}: {fault.format(repr(shown))}")

    def refuse_any(self, bad: np.ndarray, fault: str) -> None:
        if bad.any():
            self.refuse(int(bad.argmax()), fault)

    def numbers(self, kind: Any, fault: str, text: Any = None) -> np.ndarray:
        text = self.text if text is None else text
        if self.may_have_hex and pa.types.is_integer(kind):  # Arrow would read 0x10 as 16
            self.refuse_any(np.asarray(pc.match_substring(text, "x", ignore_case=True)), fault)
        try:
            return text.cast(kind).to_numpy(zero_copy_only=False, writable=True)
        except pa.ArrowInvalid:
            low, high = 0, len(text)
        while high - low > 1:  # Arrow does not say where it failed
            middle = (low + high) // 2
            try:
                text[low:middle].cast(kind)
                low = middle
            except pa.ArrowInvalid:
                high = middle
        self.refuse(low, fault)


def _content(piece: Piece) -> _Words:
    """The lines that hold a row, without their comments."""
    text = pc.split_pattern(pa.array([piece.text]), "\n").flatten()
    lines = _Words(piece.name, text, piece.first_line + np.arange(len(text)))
    too_long = pc.binary_length(text).to_numpy() > MAX_LINE_LENGTH
    lines.refuse_any(too_long, f"longer than the limit of {MAX_LINE_LENGTH:,} characters")
    if "#" in piece.text:
        text = pc.list_element(pc.split_pattern(text, "#", max_splits=1), 0)
    text = pc.ascii_trim_whitespace(text)
    filled = pc.binary_length(text).to_numpy() > 0
    return _Words(piece.name, text.filter(filled), lines.lines[filled])


def parse(piece: Piece, with_query_ids: bool) -> ParsedRows:
    content = _content(piece)
    name, lines = piece.name, content.lines
    split = pc.ascii_split_whitespace(content.text)
    words, starts = split.flatten(), split.offsets.to_numpy()[:-1]
    lengths = pc.list_value_length(split).to_numpy() - 1

    label_words = _Words(name, words.take(starts), lines)
    labels = label_words.numbers(pa.float32(), "the label {} is not a number; " + _FORM)
    label_words.refuse_any(~np.isfinite(labels), "the label {} is not a finite number")
    is_entry = np.ones(len(words), bool)
    is_entry[starts] = False

    second = _Words(name, words.take(starts + (lengths > 0)), lines)
    has_id = np.asarray(pc.starts_with(second.text, "qid:", ignore_case=True))
    query_ids = None
    if with_query_ids or has_id.any():
        second.refuse_any(
            ~has_id, "expected 'qid:ID' after the label, got {}, and no .query file applies"
        )
        digits = pc.utf8_slice_codeunits(second.text, len("qid:"))
        query_ids = second.numbers(pa.int64(), "the query id in {} is not a 64-bit integer", digits)
        is_entry[starts + 1] = False
        lengths = lengths - 1

    lower = piece.text.lower()
    entries = _Words(name, words.filter(is_entry), lines.repeat(lengths), "0x" in lower)
    indices, values, n_missing = _entries(entries, "null" in lower)
    return ParsedRows(name, lines, labels, query_ids, lengths, indices, values, n_missing)


def _entries(entries: _Words, has_null: bool) -> tuple[np.ndarray, np.ndarray, int]:
    pairs = pc.split_pattern(entries.text, ":")
    entries.refuse_any(pc.list_value_length(pairs).to_numpy() != 2, "expected index:value, got {}")
    halves, evens = pairs.flatten(), np.arange(0, 2 * len(pairs), 2, dtype=np.int32)

    bad_index = (
        f"the feature index in {{}} is not an integer from 0 to the limit of {MAX_FEATURE_INDEX:,}"
    )
    indices = entries.numbers(pa.uint16(), bad_index, halves.take(evens))
    keys = entries.lines * (MAX_FEATURE_INDEX + 1) + indices
    if (np.diff(keys) <= 0).any():
        order = keys.argsort(kind="stable")
        repeated = np.zeros(len(keys), bool)
        repeated[order[1:]] = np.diff(keys[order]) == 0
        entries.refuse_any(repeated, "the feature index in {} appears twice in the row")

    text = halves.take(evens + 1)
    if has_null:
        text = pc.if_else(pc.equal(pc.ascii_lower(text), "null"), "nan", text)
    values = entries.numbers(pa.float32(), "the value in {} is not a number", text)
    entries.refuse_any(np.isinf(values), "the value in {} is not finite in float32")
    missing = np.isnan(values)
    values[missing] = 0
    return indices, values, int(missing.sum())
