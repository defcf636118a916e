"""Records from JSON Lines and from JSON arrays, one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from lm_lightning.data.readers.base import MAX_RECORD, TOO_LONG, BrokenRecord, Record
from lm_lightning.data.readers.rows import Numeral, conventional_rule, plain

_DECODER = json.JSONDecoder(parse_int=Numeral, parse_float=Numeral)
_SPACE = re.compile(r"[\s\ufeff]*")  # joining files leaves byte-order marks between records


class _Scanner:
    """Parses one value after another from blocks of text, holding little more than the current one."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self.blocks, self.text, self.at, self.line = blocks, "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def value(self) -> tuple[Any, int, int]:
        """The next value, its line and its length."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if unfinished and self._read_more():
                    continue
                raise BrokenRecord(self.line, self._explain(error)) from None
            except RecursionError:
                raise BrokenRecord(self.line, "the record is nested too deeply (many hundreds of levels)") from None
            line, size = self.line, end - self.at
            if size > MAX_RECORD:
                raise BrokenRecord(line, TOO_LONG)
            self._advance(end)
            return value, line, size

    def _explain(self, error: json.JSONDecodeError) -> str:
        further = self.text.count("\n", self.at, error.pos)
        place = f", {further} line{'s' * (further > 1)} further on" if further else ""
        return f"the record is not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting')}{place})"

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        """Double the unread text, so that parsing a long value again and again still takes linear time."""
        parts = [self.text[self.at :]]
        size = held = len(parts[0])
        if held > MAX_RECORD:
            raise BrokenRecord(self.line, TOO_LONG)
        while size <= min(2 * held, MAX_RECORD) and (block := next(self.blocks, None)):
            parts.append(block)
            size += len(block)
        if size > held:
            self.text, self.at = "".join(parts), 0
        return size > held


def read_json(blocks: Iterator[str]) -> Iterator[Record]:
    """The records of an array, or those that follow one another, on one line each or on several."""
    scanner = _Scanner(blocks)
    if not scanner.take("["):
        while scanner.peek():
            yield _record(*scanner.value())
        return
    while not scanner.take("]"):
        if not scanner.peek():
            raise BrokenRecord(scanner.line, "the file ends before its array is closed, so it may be cut short")
        yield _record(*scanner.value())
        if not scanner.take(",") and scanner.peek() not in ("]", ""):
            raise BrokenRecord(scanner.line, "a comma is missing before this record")
    if scanner.peek():
        raise BrokenRecord(scanner.line, 'more follows the array, but a record must be an object: {"text": ...}')


def read_json_file(blocks: Iterator[str], column: str | None) -> tuple[Iterator[Record] | None, Iterator[str]]:
    """The records of a `.json` file, or None if it is just a source file; and its text, to be read instead."""
    seen: list[str] = []

    def watched() -> Iterator[str]:
        for block in blocks:
            seen.append(block)
            yield block

    def replayed() -> Iterator[str]:
        while seen:
            yield seen.pop(0)
        yield from blocks

    scanner, text = _Scanner(watched()), replayed()
    if scanner.take("["):
        is_data = scanner.peek() in ("{", '"', "]") or (scanner.take("[") and scanner.peek() == "{")
        return read_json(text) if is_data else None, text
    try:
        value, line, size = scanner.value()
    except BrokenRecord as error:
        # Settings files may have comments; but a file that is shaped like data is broken data.
        start = "".join(seen[:2])
        if error.problem == TOO_LONG or re.search(r'^\{.*\n\s*^\{|"(text|content|messages)"\s*:', start, re.MULTILINE):
            raise
        return None, text
    if not isinstance(value, dict):
        return None, text
    if scanner.peek() == "{":
        return read_json(text), text
    rows = _rows_within(value, column)
    if rows and scanner.peek():
        return read_json(text), text  # which will name the line
    return (_record(row, line, size // len(rows)) for row in rows) if rows else None, text


def _rows_within(whole: dict[str, Any], column: str | None) -> list[Any]:
    """The rows of a file that is one object: a table by columns, one record, a wrapped list, or records by id."""

    def have_text(rows: list[Any]) -> bool:
        if not _are_rows(sample := rows[:100]):
            return False
        if column:
            return any(plain(key) in (plain(column), plain(column.split(".")[0])) for row in sample for key in row)
        rule = conventional_rule(sample)
        return rule is not None and any(map(rule.text, sample))

    values = list(whole.values())
    by_columns = []
    if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):  # pandas' default
        by_columns = [{name: cells[key] for name, cells in whole.items()} for key in values[0]] if values else []
    elif all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        by_columns = [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    if have_text(by_columns) and not {"messages", "conversations", "translation"} & set(map(plain, whole)):
        return by_columns
    lists = {key: value for key, value in whole.items() if isinstance(value, list) and have_text(value)}
    if have_text([whole]):
        if not column:
            _require_one_record(whole, lists)
        return [whole]
    if column and not lists and not have_text(values):  # records that lack the column, so that the error can say so
        lists = {key: value for key, value in whole.items() if isinstance(value, list) and _are_rows(value)}
    if 2 * len(str(lists)) < len(str(values)):  # an aside in something else, like the added tokens of a tokenizer
        return values if have_text(values) else []
    if len(lists) > 1:
        raise BrokenRecord(1, f"there are several lists of records ({', '.join(lists)}), which need a file each")
    return next(iter(lists.values()), [])


def _require_one_record(whole: dict[str, Any], lists: dict[str, list[Any]]) -> None:
    """An object's own text that is far shorter than that of a list in it may be just a status beside the data."""
    if rule := conventional_rule([whole]):
        own = len(rule.text(whole) or "")
        for key in lists.keys() - rule.columns:
            if 20 * own < _text_length(lists[key]):
                raise BrokenRecord(1, f"the text may be {rule.description} or the records in {key}: set --data.column")


def _are_rows(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, dict) for value in values)


def _text_length(rows: list[Any]) -> int:
    rule = conventional_rule(rows[:100])
    return sum(len(rule.text(row) or "") for row in rows) if rule else 0


def _record(value: Any, line: int, size: int) -> Record:
    if isinstance(value, dict):
        return Record(value, line, size)
    if value is None or type(value) is str:
        return Record({"text": value}, line, size)
    if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        return Record({"messages": value}, line, size)
    raise BrokenRecord(line, 'a record must be an object, such as {"text": ...}, or a string')
