"""Read CSV and TSV as spreadsheets and scripts write them. Cells are never converted to other types."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Literal, NamedTuple, TextIO

from lm_lightning.data.readers.base import MAX_RECORD, TOO_LONG, BadRecord, Record
from lm_lightning.data.readers.rows import KNOWN_COLUMNS, Numeral, plain

_SAMPLE = 1 << 18  # the layout is inferred from the lines that start within this many characters
_LONGEST_SAMPLE = 1 << 24
_TITLE_ROWS = 10
_NUMBER = re.compile(r"[-+]?\.?\d[\d.,:/TZeE+ -]{0,40}")  # or a date, or a time
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"[^"]*(?:""[^"]*)*"(?![^\t\n])')


class _Row(NamedTuple):
    cells: list[str]
    line: int


class _Dialect(NamedTuple):
    delimiter: str
    quoted: bool = True
    spaced: bool = False  # a space follows every delimiter


class _Layout(NamedTuple):
    dialect: _Dialect
    rows: list[_Row]  # of the sample
    header: int  # an index into rows


def read_table(text: TextIO, delimiter: str, columns: list[str], dropped: Counter[str]) -> Iterator[Record]:
    """The rows of a table. `delimiter` is only tried first. `columns` are names that the header is known to have."""
    csv.field_size_limit(MAX_RECORD)
    sample = text.read(_SAMPLE - 1) + text.readline(_LONGEST_SAMPLE)
    delimiters = [delimiter, ",", ";", *(mark for mark in "\t|" if mark in sample)]
    hint = re.match(r'"?sep=([^"\n])"?\n', sample)  # Excel writes this line above the table
    if hint:
        delimiters, sample = [hint[1]], sample[hint.end() - 1 :]
    known = frozenset(map(plain, columns)) or KNOWN_COLUMNS
    layouts = [_layout(sample, each, known) for each in dict.fromkeys(delimiters)]
    layout = max(layouts, key=lambda layout: _delimiter_score(layout, known))

    rows = _rows(text, layout.dialect, skip=1 if hint else 0)
    if layout.header:
        dropped["title above the header"] += len(list(islice(rows, layout.header)))
    header = next(rows, None)
    if header is None:
        return
    names = _names(header, layout.rows[layout.header + 1 :], known)
    # Numeric columns are marked, so that they are not candidates for the text column.
    numeric = {name for index, name in enumerate(names) if _is_numeric(layout, index) and len(names) > 1}
    for cells, number in rows:
        if len(cells) != len(names) and (len(cells) < _filled_width(header) or any(cells[len(names) :])):
            problem = f"the header has {len(names)} columns, but this row has {len(cells)}"
            advice = f"text with {layout.dialect.delimiter!r} or a line end in it needs quotes"
            raise BadRecord(f"{problem} ({advice})", number)
        if cells[0].lstrip("\ufeff") == header.cells[0] and cells[1:] == header.cells[1:] and len(names) > 1:
            dropped["repeated header"] += 1
            continue
        row = {name: Numeral(cell) if name in numeric else cell for name, cell in zip(names, cells, strict=False)}
        yield Record(row, number, sum(map(len, cells)))


def _rows(text: TextIO, dialect: _Dialect, skip: int = 0) -> Iterator[_Row]:
    """The rows that are not blank, after the first `skip` lines."""
    delimiter, quoted, spaced = dialect
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    text.seek(0)
    lines = islice(text, skip, None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
    line, needed_quotes = skip + 1, False  # the line on which the next row starts
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield _Row(cells, line)
            last_line = skip + reader.line_num
            needed_quotes = needed_quotes or last_line > line
            line = last_line + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise BadRecord(f"{TOO_LONG}, or a quote is never closed", line) from None
        if delimiter != "\t" or needed_quotes or not quoted:
            raise BadRecord('a quote is never closed, or one inside a quoted cell is not doubled ("")', line) from None
        # Many TSV files have no quoting at all, and the first sign of it may come late.
        yield from _rows(text, dialect._replace(quoted=False), skip=line - 1)


def _layout(sample: str, delimiter: str, known: frozenset[str]) -> _Layout:
    dialect = _Dialect(delimiter, quoted=delimiter != "\t" or not _has_bare_quotes(sample))
    rows = _first_rows(sample, dialect)
    if rows:
        below_title = sample.split("\n", rows[_find_header(rows, known)].line - 1)[-1]
        if _is_spaced(below_title, delimiter):
            dialect = dialect._replace(spaced=True)
            rows = _first_rows(sample, dialect)
    return _Layout(dialect, rows, _find_header(rows, known))


def _first_rows(sample: str, dialect: _Dialect) -> list[_Row]:
    rows: list[_Row] = []
    with suppress(BadRecord):  # the sample may end inside a cell. Real faults are reported when the file is read.
        rows.extend(islice(_rows(io.StringIO(sample), dialect), 200))
    return rows


def _is_spaced(table: str, delimiter: str) -> bool:
    """True if a space follows every delimiter outside quotes. Those spaces are then layout, not text."""
    unquoted = '"'.join(table.split('"')[::2])
    return f"{delimiter} " in table.partition("\n")[0] and not re.search(rf'{re.escape(delimiter)}[^ "\n]', unquoted)


def _has_bare_quotes(sample: str) -> bool:
    """True if a TSV file has quotes that do not enclose a cell, which shows that its writer did not quote."""
    unquoted = _QUOTED_CELL.sub("", sample)
    if len(sample) >= _SAMPLE and '"' in unquoted:  # the sample may end inside a cell
        unquoted = _QUOTED_CELL.sub("", sample + '"')
    return '"' in unquoted


def _find_header(rows: list[_Row], known: frozenset[str]) -> int:
    """The index of the first row that is not a title."""
    if not rows:
        return 0
    width = Counter(map(_filled_width, rows[len(rows) // 2 :])).most_common(1)[0][0]
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        if _has_known_name(row, known):
            # A data cell may also say `question`. So the rows above must be narrower, or end at a blank line.
            narrower = width == 1 or all(_filled(title) < _filled(row) for title in rows[:index])
            above, below = rows[max(0, index - 1)], rows[min(index + 1, len(rows) - 1)]
            blank_above = row.line > above.line + 1 and "\n" not in "".join(above.cells)
            if narrower or (blank_above and below.line == row.line + 1):
                return index
            break
    wide = (index for index, row in enumerate(rows[:_TITLE_ROWS]) if _filled_width(row) >= min(width, 2))
    return next(wide, 0)


def _delimiter_score(layout: _Layout, known: frozenset[str]) -> tuple[bool, bool, float]:
    """Rank a delimiter: it should reveal a known column, split the header, and give rows as wide as the header."""
    if not layout.rows:
        return False, False, 0
    header, *rows = layout.rows[layout.header :]
    fitting = sum(len(row.cells) == len(header.cells) for row in rows)
    return _has_known_name(header, known), len(header.cells) > 1, fitting


def _names(header: _Row, rows: list[_Row], known: frozenset[str]) -> list[str]:
    """The columns' names. Refuses a header that looks like a row of data."""
    names = [cell.strip().strip('"') or f"column {index + 1}" for index, cell in enumerate(header.cells)]
    wordy = any(_NUMBER.fullmatch(name) or name[-1] in ".!?" or name.count(" ") > 3 or name[60:] for name in names)
    # A cell that repeats lower in its column is a label, such as `spam`, and not a column's name.
    recurs = any(0 < sum(map(str.__eq__, names, row.cells)) < len(names) for row in rows)
    if (wordy or recurs) and not _has_known_name(header, known):
        remedy = "add a header that names a column `text`, or set --data.column if this is the header"
        raise BadRecord(f"this row looks like data: {remedy}", header.line)
    for name, count in Counter(map(plain, names)).items():
        if count > 1 and (name in known or not _has_known_name(header, known)):
            raise BadRecord(f"{count} columns are called {name:.60}", header.line)
    return names


def _is_numeric(layout: _Layout, index: int) -> bool:
    cells = [cell for row in layout.rows[layout.header + 1 :] for cell in row.cells[index : index + 1] if cell]
    numbers = sum(bool(_NUMBER.fullmatch(cell.strip())) for cell in cells)
    return 0 < numbers == sum(plain(cell) not in ("na", "n/a", "nan", "null") for cell in cells)


def _has_known_name(row: _Row, known: frozenset[str]) -> bool:
    return any(plain(cell).strip('"') in known for cell in row.cells)


def _filled(row: _Row) -> int:
    """The number of cells with text. The first always counts, because pandas leaves its index column unnamed."""
    return 1 + sum(bool(cell.strip()) for cell in row.cells[1:])


def _filled_width(row: _Row) -> int:
    return max(index + 1 for index, cell in enumerate(row.cells) if cell.strip())
