"""Read JSON Lines and JSON arrays, one record at a time.

The standard decoder is used on a sliding window. A decoder for single lines would refuse records that span lines, and
`ijson` refuses the NaN that Python writes, changes the spelling of numbers, and reports no line numbers.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from lm_lightning.data.readers.base import BLOCK, MAX_RECORD, TOO_LONG, BadRecord, Record
from lm_lightning.data.readers.rows import Numeral, conventional_rule, plain

_DECODER = json.JSONDecoder(parse_int=Numeral, parse_float=Numeral)
_SPACE = re.compile(r"[\s\ufeff]*")  # concatenated files have byte-order marks between records
_NOT_JSON = ("//", "/*", "#", "```", "~~~")
_LOOKS_LIKE_DATA = re.compile(
    r"^\{.*\n\s*^\{"  # an object on each line
    r'|^\[(\s*(//|#).*)?\s*[{"]'  # an array of records
    r'|"(text|content|messages|conversations?|instruction|prompt|question|problem)"\s*:',
    re.MULTILINE | re.IGNORECASE,
)


class _Scanner:
    """Parses consecutive JSON values from a file. It holds little more than the current value in memory."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.text, self.at = "", 0  # a window on the file, and the position in it
        self.line = 1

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
                raise BadRecord(self._explain(error), self.line) from None
            except RecursionError:
                raise BadRecord("the record is nested too deeply (many hundreds of levels)", self.line) from None
            line, size = self.line, end - self.at
            if size > MAX_RECORD:
                raise BadRecord(TOO_LONG, line)
            self._advance(end)
            return value, line, size

    def _explain(self, error: json.JSONDecodeError) -> str:
        if self.text.startswith(_NOT_JSON, error.pos):
            return "JSON cannot have a comment or a code fence"
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        further = self.text.count("\n", self.at, error.pos)
        if further:
            reason += f", on line {further + 1} of the record"
        return f"the record is not valid JSON ({reason})"

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        """Double the unread text, so that the retries on a long value take linear time in all."""
        unread = self.text[self.at :]
        if len(unread) > MAX_RECORD:
            raise BadRecord(TOO_LONG, self.line)
        more = self.file.read(max(BLOCK, min(len(unread), MAX_RECORD - len(unread))))
        if more:
            self.text, self.at = unread + more, 0
        return bool(more)


def read_json(file: TextIO) -> Iterator[Record]:
    """The records in an array, or in a sequence of values. A record may span lines."""
    scanner = _Scanner(file)
    if not scanner.take("["):
        while scanner.peek():
            yield _record(*scanner.value())
        return
    while not scanner.take("]"):
        if not scanner.peek():
            raise BadRecord("the file ends before its array is closed, so it may be cut short", scanner.line)
        yield _record(*scanner.value())
        if not scanner.take(",") and scanner.peek() not in ("]", ""):
            raise BadRecord("a comma is missing before this record", scanner.line)
    if scanner.peek():
        problem = "more follows the array: a file must hold one array, or one object on each line"
        raise BadRecord(problem, scanner.line)


def read_json_file(file: TextIO, columns: list[str]) -> Iterator[Record] | None:
    """The records of a `.json` file, or None for a source file such as `package.json`."""

    def rewound() -> TextIO:
        file.seek(0)
        return file

    def looks_like_data() -> bool:
        return bool(_LOOKS_LIKE_DATA.search(rewound().read(BLOCK)))

    scanner = _Scanner(file)
    if scanner.take("["):
        is_data = scanner.peek() in ("{", '"', "]") or (scanner.take("[") and scanner.peek() == "{")
        is_data = is_data or (scanner.peek() in ("/", "#") and looks_like_data())
        return read_json(rewound()) if is_data else None
    try:
        value, line, size = scanner.value()
    except BadRecord as error:
        # A settings file may have comments, and is read as source code. A file that looks like data is an error.
        if str(error) == TOO_LONG or looks_like_data():
            raise
        return None
    if not isinstance(value, dict):
        return None
    if scanner.peek() == "{":
        return read_json(rewound())  # JSON Lines, under the extension .json
    rows = _rows_within(value, columns)
    if rows and scanner.peek():
        return read_json(rewound())  # this reports the stray text that follows the object
    return (_record(row, line, size // len(rows)) for row in rows) if rows else None


def _rows_within(whole: dict[str, Any], columns: list[str]) -> list[Any]:
    """The rows of a file that is one object: a table by columns, one record, a wrapped list, or records by id."""

    def have_text(rows: list[Any]) -> bool:
        if not _are_rows(sample := rows[:100]):
            return False
        if columns:
            names = {plain(name) for column in columns for name in (column, column.split(".")[0])}
            return any(plain(key) in names for row in sample for key in row)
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
        if not columns:
            _require_one_record(whole, lists)
        return [whole]
    if columns and not lists and not have_text(values):  # take any records, so that the error lists their columns
        lists = {key: value for key, value in whole.items() if isinstance(value, list) and _are_rows(value)}
    if 2 * len(str(lists)) < len(str(values)):  # the lists are a minor part, such as a tokenizer's added tokens
        return values if have_text(values) else []
    if len(lists) > 1:
        raise BadRecord(f"there are several lists of records ({', '.join(lists)}), which need a file each")
    return next(iter(lists.values()), [])


def _require_one_record(whole: dict[str, Any], lists: dict[str, list[Any]]) -> None:
    """Refuse an object whose own text is far shorter than that of a list in it, as in an API's reply."""
    if rule := conventional_rule([whole]):
        for key in lists.keys() - rule.columns:
            inner = conventional_rule(lists[key][:100])
            if inner and 20 * len(rule.text(whole) or "") < sum(len(inner.text(row) or "") for row in lists[key]):
                raise BadRecord(f"the text may be {rule.description} or the records in {key}: set --data.column")


def _are_rows(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, dict) for value in values)


def _record(value: Any, line: int, size: int) -> Record:
    if isinstance(value, dict):
        return Record(value, line, size)
    if value is None or type(value) is str:
        return Record({"text": value}, line, size)
    if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        return Record({"messages": value}, line, size)
    raise BadRecord('a record must be an object, such as {"text": ...}, or a string', line)
