"""Read one file of any format. A large file is cut into spans, which can be read in any order."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import BinaryIO, TextIO

from lm_lightning.data.readers import text as texts
from lm_lightning.data.readers.base import (
    BLOCK,
    RECORDS,
    BadRecord,
    Passage,
    ReadOptions,
    Record,
    Row,
    compression_of,
    format_of,
)
from lm_lightning.data.readers.columnar import Arrow, ColumnarFile, Parquet
from lm_lightning.data.readers.json_records import read_json, read_json_file
from lm_lightning.data.readers.rows import NO_TEXT, RowFilter
from lm_lightning.data.readers.tables import read_table
from lm_lightning.errors import UserError

_SAMPLE_ROWS = 1000
_COMPRESSION_RATIO = 3  # typical of text
_FEW_DOCUMENTS = 10
_MARKER_LINE = re.compile(rf"\n({texts.END_OF_TEXT})\n")


class TextFile:
    """An open file of prose, source code, JSON or CSV. Its spans count bytes."""

    def __init__(self, text: TextIO, name: str, options: ReadOptions) -> None:
        self.text, self.name, self.options = text, name, options
        self.format = format_of(name)
        self.may_have_markers = self.format in ("text", None)  # in markup or code, `</s>` does not end a document

    def is_prose(self) -> bool:
        """True for running text, and False for records or for many documents between delimiters."""
        if self.format in RECORDS and self.format != "json":
            return False
        if self._records(self.options.named_columns, Counter()) is not None:
            return False
        if not self._delimiter:
            return True
        first_mib = self._head.encode()[:BLOCK].decode(errors="ignore")
        return len(self._delimiter.findall(first_mib)) < _FEW_DOCUMENTS

    def columns(self) -> str | None:
        """The columns that the text comes from, such as `question + answer`. None if the file has no rows."""
        _, row_filter = self._records_and_filter(Counter())
        return row_filter.rule.description if row_filter else None

    def stray_marker(self) -> str | None:
        """An end-of-text token near the top of the file that will be read as ordinary text."""
        if not self.may_have_markers:
            return None
        marker = re.search(texts.END_OF_TEXT, self._delimiter.sub("", self._head) if self._delimiter else self._head)
        return marker[0] if marker else None

    def cut(self, target_bytes: int) -> list[tuple[int, int, int]]:
        """Cut a local file into spans of about `target_bytes`: each one's start, stop and estimated bytes of text."""
        path = Path(self.name)
        size = path.stat().st_size
        if compression_of(path):
            return [(0, size, size * _COMPRESSION_RATIO)]
        if size <= target_bytes or self.format in ("csv", "tsv"):
            return [(0, size, size)]
        if self._records(self.options.named_columns, Counter()) is None:
            find_cut = partial(texts.cut_documents, self._delimiter) if self._delimiter else texts.cut_prose
        elif self._head[:256].lstrip().startswith("{"):
            find_cut = texts.cut_records
        else:  # one JSON array
            return [(0, size, size)]
        offsets = texts.byte_cuts(path, self.options.encoding, target_bytes, find_cut)
        return [(start, stop, stop - start) for start, stop in pairwise(offsets)]

    def read(self, dropped: Counter[str]) -> Iterator[Passage]:
        """The text of the whole file. Rows that are left out are counted in `dropped`, by reason."""
        records, row_filter = self._records_and_filter(dropped)
        if records is not None:
            return _row_texts(records, row_filter, dropped)
        self.text.seek(0)
        return self._running_text(self.text, True, True, dropped)

    def read_span(self, span: range, dropped: Counter[str]) -> Iterator[Passage]:
        """The text of a span from `cut`."""
        size = Path(self.name).stat().st_size
        if len(span) == size:
            yield from self.read(dropped)
            return
        records, row_filter = self._records_and_filter(Counter())  # from the top, so that all the spans agree
        try:
            with texts.open_text(self.name, self.options.encoding, span=span) as text:
                if records is not None:
                    yield from _row_texts(read_json(text), row_filter, dropped)
                else:
                    yield from self._running_text(text, span.start == 0, span.stop == size, dropped)
        except BadRecord as error:
            if span.start:  # the parser counted lines from the start of the span
                with texts.open_text(self.name, self.options.encoding, span=range(span.start)) as before:
                    error.line += sum(block.count("\n") for block in texts.blocks(before))
            raise

    def rows(self, expected: list[str]) -> Iterator[Row]:
        """The rows with all their columns. The `expected` names help to find a header, or the records in an object."""
        records = self._records(expected, Counter())
        if records is None and self.format == "json":
            self.text.seek(0)
            records = read_json(self.text)
        if records is None:
            raise UserError(f"{self.name} has no rows: give a JSON Lines, JSON, CSV, Parquet or Arrow file")
        return (record.row for record in records)

    def _records(self, expected: list[str], dropped: Counter[str]) -> Iterator[Record] | None:
        self.text.seek(0)
        if self.format == "json":
            return read_json_file(self.text, expected)
        if self.format == "jsonl":
            return read_json(self.text)
        if self.format in ("csv", "tsv"):
            return read_table(self.text, "," if self.format == "csv" else "\t", expected, dropped)
        return None

    @cached_property
    def _head(self) -> str:
        self.text.seek(0)
        head = self.text.read(BLOCK)
        self.text.seek(0)
        return head

    @cached_property
    def _delimiter(self) -> re.Pattern[str] | None:
        """What separates the documents: the user's delimiter, or an end-of-text line if the first block has one."""
        pattern = texts.delimiter_pattern(self.options.delimiter)
        if self.options.delimiter is not None or (self.may_have_markers and pattern.search(self._head)):
            return pattern
        return None

    def _records_and_filter(self, dropped: Counter[str]) -> tuple[Iterator[Record] | None, RowFilter | None]:
        """The records, if it is a file of records, and the filter that the first of them call for, if there are any."""
        records = self._records(self.options.named_columns, dropped)
        if records is None:
            return None, None
        sample, size = [], 0
        for record in records:
            sample.append(record)
            size += record.size
            if len(sample) == _SAMPLE_ROWS or size >= BLOCK:
                break
        row_filter = RowFilter([record.row for record in sample], self.options, self.name) if sample else None
        return chain(sample, records), row_filter

    def _running_text(self, text: TextIO, first: bool, last: bool, dropped: Counter[str]) -> Iterator[Passage]:
        name = self.name
        if self.options.min_score is not None:
            raise UserError(f"{name} is plain text and has no scores: leave it out, or drop min_score")
        if self._delimiter:
            yield from texts.documents(text, self._delimiter)
            return
        for passage in texts.passages(texts.blocks(text), first, last):
            if self.may_have_markers and (marker := _MARKER_LINE.search(passage.text)):
                raise UserError(f"{name} has a line {marker[1]}: pass --data.delimiter '{marker[1]}' to split it there")
            if passage.first and passage.last and not passage.text.strip():
                dropped[NO_TEXT] += 1
            else:
                yield passage


def _row_texts(records: Iterator[Record], row_filter: RowFilter | None, dropped: Counter[str]) -> Iterator[Passage]:
    for record in records:
        try:
            text = row_filter and row_filter.text(record.row, dropped)
        except BadRecord as error:
            error.line = record.line
            raise
        if text:
            yield Passage(text, True, True)


@contextmanager
def open_file(name: str, options: ReadOptions, remote: BinaryIO | None = None) -> Iterator[TextFile | ColumnarFile]:
    """Open a file in the format that its name implies. `remote` is the file, if it is not on this machine."""
    if format_of(name) in ("parquet", "arrow"):
        kind = Parquet if format_of(name) == "parquet" else Arrow
        with kind.open(name, options, remote) as table:
            yield table
        return
    try:
        with texts.open_text(name, options.encoding, remote=remote) as text:
            yield TextFile(text, name, options)
    except BadRecord as error:
        raise UserError(f"{name}, line {error.line}: {error}. Fix that line, or leave the file out") from None
