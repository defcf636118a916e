"""Read one file of any format. A large file is cut into spans, which can be read in any order."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lm_lightning.data.readers import columnar, cuts, decoding
from lm_lightning.data.readers.base import BrokenRecord, Passage, ReadOptions, Record
from lm_lightning.data.readers.formats import COLUMNAR, RECORDS, format_of
from lm_lightning.data.readers.json_records import read_json, read_json_file
from lm_lightning.data.readers.rows import NO_TEXT, BadValue, Row, RowFilter
from lm_lightning.data.readers.tables import read_table
from lm_lightning.errors import UserError, require

_SAMPLE_ROWS = 1000
_SAMPLE_SIZE = 1 << 20  # characters
_COMPRESSION_RATIO = 3  # typical of text
_FEW_DOCUMENTS = 10
_MARKER_LINE = re.compile(rf"\n({cuts.END_OF_TEXT})\n")


class _Content(NamedTuple):
    """How a file is read. A JSON or CSV file has `records`, and a `rows` filter if there are any. Prose has `text`."""

    text: Iterator[str]
    head: str = ""  # the first block of `text`
    delimiter: re.Pattern[str] | None = None
    records: Iterator[Record] | None = None
    rows: RowFilter | None = None


def is_prose(path: str | Path, options: ReadOptions) -> bool:
    """True for running text, and False for records or for many documents between delimiters."""
    kind = format_of(path)
    if kind != "json" and (kind in RECORDS or options.rules < 2):
        return kind not in RECORDS
    content = _inspect(path, options)
    documents = len(content.delimiter.findall(content.head)) if content.delimiter else 0
    return content.records is None and documents < _FEW_DOCUMENTS


def describe_columns(path: str | Path, options: ReadOptions) -> str | None:
    """The columns that the text comes from, such as `question + answer`. None if the file has no rows."""
    if format_of(path) in COLUMNAR:
        with columnar.open_table(Path(path), str(path)) as table:
            return columnar.row_filter(table, options, str(path)).rule.description
    rows = _inspect(path, options).rows
    return rows.rule.description if rows else None


def marker_in(path: str | Path, options: ReadOptions) -> str | None:
    """Find an end-of-text token near the top of a plain text file that will be read as ordinary text."""
    if not _may_have_markers(str(path), options):
        return None
    content = _inspect(path, options)
    marker = re.search(cuts.END_OF_TEXT, content.delimiter.sub("", content.head) if content.delimiter else content.head)
    return marker[0] if marker else None


def split_file(path: str | Path, options: ReadOptions, target_bytes: int) -> list[tuple[int, int, int]]:
    """Cut a file into spans of about `target_bytes`. Returns each span's start, stop and estimated bytes of text.

    Starts and stops count row groups in Parquet and Arrow, and bytes elsewhere.
    """
    if format_of(path) in COLUMNAR:
        with columnar.open_table(Path(path), str(path)) as table:
            columns = columnar.row_filter(table, options, str(path)).rule.columns
            return columnar.pack_groups(list(table.sizes(columns)), target_bytes)
    with _opened(path) as file:
        size, head = Path(path).stat().st_size, file.read(decoding.BLOCK)
        if decoding.decompressor(head):
            return [(0, size, size * _COMPRESSION_RATIO)]
        offsets = [0, size]
        if size > target_bytes and format_of(path) not in ("csv", "tsv"):
            codec, mark = decoding.codec_of(head, str(path), options.encoding)
            content = _inspect(path, options)
            if content.records is None:
                cut = partial(cuts.cut_documents, content.delimiter) if content.delimiter else cuts.cut_prose
                offsets = cuts.byte_cuts(file, size, codec, target_bytes + mark, cut)
            elif head[mark : mark + 256].decode(codec, "ignore").lstrip().startswith("{"):
                offsets = cuts.byte_cuts(file, size, codec, target_bytes + mark, cuts.cut_records)
    return [(start, stop, stop - start) for start, stop in pairwise(offsets)]


def read_span(path: Path, start: int, stop: int, options: ReadOptions, dropped: Counter[str]) -> Iterator[Passage]:
    """The text of a span from `split_file`. Rows that are left out are counted in `dropped`, by reason."""
    name = str(path)
    if format_of(path) in COLUMNAR:
        yield from filter(None, columnar.read_groups(path, name, range(start, stop), options, dropped))
        return
    with _opened(path) as file:
        size = path.stat().st_size
        require(stop <= size, f"{name} changed while it was being read: run the command again")
        if (start, stop) == (0, size):
            yield from read_stream(file, name, options, dropped)
            return
        codec, mark = decoding.codec_of(file.read(decoding.BLOCK), name, options.encoding)

        def text(start: int, stop: int) -> Iterator[str]:
            start = file.seek(max(start, mark))
            blocks = (file.read(min(decoding.BLOCK, stop - at)) for at in range(start, stop, decoding.BLOCK))
            return decoding.decode(blocks, codec, name, start)

        # The top of the file decides how it is read, so that all of its spans agree.
        content = _inspect(path, options)._replace(text=text(start, stop))
        if content.records is not None:
            content = content._replace(records=read_json(content.text))
        with _naming_lines(name, lambda: sum(block.count("\n") for block in text(0, start))):
            yield from _passages(content, start == 0, stop == size, name, options, dropped)


def read_stream(file: BinaryIO, name: str, options: ReadOptions, dropped: Counter[str]) -> Iterator[Passage]:
    """The text of a whole file, in the format that `name` implies.

    The file is read lazily and left open. Its own exceptions pass through unchanged.
    """
    if format_of(name) in COLUMNAR:
        yield from filter(None, columnar.read_groups(file, name, columnar.ALL_GROUPS, options, dropped))
        return
    with _naming_lines(name):
        yield from _passages(_content(file, name, options, dropped), True, True, name, options, dropped)


def read_rows(path: str | Path, options: ReadOptions) -> Iterator[Row]:
    """The rows of a JSON, CSV, Parquet or Arrow file, with all their columns. Numbers in text files are `Numeral`s."""
    if format_of(path) in COLUMNAR:
        yield from columnar.read_rows(Path(path))
        return
    with _opened(path) as file, _naming_lines(str(path)):
        records = _records(file, str(path), options, Counter())
        if records is None and format_of(path) == "json":  # it cannot be source code here
            records = read_json(decoding.read_text(file, str(path), options.encoding))
        if records is None:
            raise UserError(f"{path} has no rows: give a JSON Lines, JSON, CSV, Parquet or Arrow file")
        yield from (record.row for record in records)


def _records(file: BinaryIO, name: str, options: ReadOptions, dropped: Counter[str]) -> Iterator[Record] | None:
    """A file's records, or None if it is not a file of records."""
    read = partial(decoding.read_text, file, name, options.encoding)
    match format_of(name):
        case "json":
            return read_json_file(read, options.named_columns)
        case "jsonl":
            return read_json(read())
        case "csv" | "tsv" as kind:
            return read_table(read(), "," if kind == "csv" else "\t", options.named_columns, dropped)
    return None


def _content(file: BinaryIO, name: str, options: ReadOptions, dropped: Counter[str]) -> _Content:
    """Read the top of a file, and decide from it how the file becomes documents."""
    records, text = _records(file, name, options, dropped), decoding.read_text(file, name, options.encoding)
    if records is None:
        head, pattern = next(text, ""), cuts.delimiter_pattern(options.delimiter)
        is_delimited = options.delimiter is not None or (_may_have_markers(name, options) and pattern.search(head))
        return _Content(chain([head], text), head, pattern if is_delimited else None)
    sample: list[Record] = []
    size = 0
    while len(sample) < _SAMPLE_ROWS and size < _SAMPLE_SIZE and (record := next(records, None)):
        sample.append(record)
        size += record.size
    rows = RowFilter([record.row for record in sample], options, name) if sample else None
    return _Content(text, records=chain(sample, records), rows=rows)


def _inspect(path: str | Path, options: ReadOptions) -> _Content:
    """As `_content`, but the file is closed again, so that its text and records cannot be read."""
    with _opened(path) as file, _naming_lines(str(path)):
        return _content(file, str(path), options, Counter())


def _may_have_markers(name: str, options: ReadOptions) -> bool:
    """Lines such as `<|endoftext|>` separate documents in plain text, but not in markup or code."""
    return options.rules >= 2 and format_of(name) in ("text", None)


def _passages(
    content: _Content, first: bool, last: bool, name: str, options: ReadOptions, dropped: Counter[str]
) -> Iterator[Passage]:
    if content.records is not None:
        for record in content.records:
            try:
                text = content.rows and content.rows.text(record.row, dropped)
            except BadValue as error:
                raise BrokenRecord(record.line, str(error)) from None
            if text:
                yield Passage(text, True, True)
        return
    require(options.min_score is None, f"{name} is plain text and has no scores: leave it out, or drop min_score")
    if content.delimiter:
        yield from cuts.documents(content.text, content.delimiter)
        return
    for passage in cuts.passages(content.text, first, last):
        if _may_have_markers(name, options) and (marker := _MARKER_LINE.search(passage.text)):
            raise UserError(f"{name} has a line {marker[1]}: pass --data.delimiter '{marker[1]}' to split it there")
        if passage.first and passage.last and not passage.text.strip():
            dropped[NO_TEXT] += 1
        else:
            yield passage


@contextmanager
def _opened(path: str | Path) -> Iterator[BinaryIO]:
    try:
        with Path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}): check the file and its permissions") from None


@contextmanager
def _naming_lines(name: str, lines_before: Callable[[], int] = int) -> Iterator[None]:
    """Add the file and line to a parser's error. `lines_before` is slow, so it is called only after an error."""
    try:
        yield
    except BrokenRecord as error:
        raise UserError(
            f"{name}, line {lines_before() + error.line}: {error.problem}. Fix that line, or leave the file out"
        ) from None
