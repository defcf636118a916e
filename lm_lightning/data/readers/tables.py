"""Records from CSV and TSV, as spreadsheets and scripts write them. Cells stay exactly as they are spelt."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from lm_lightning.data.readers.base import MAX_RECORD, TOO_LONG, BrokenRecord, Record
from lm_lightning.data.readers.rows import KNOWN_COLUMNS, Numeral, plain

_SAMPLE = 1 << 18  # characters that the layout is worked out from
_TITLE_ROWS = 10
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")


class _Row(NamedTuple):
    cells: list[str]
    line: int


class _Layout(NamedTuple):
    delimiter: str
    quoted: bool
    rows: list[_Row]  # of the sample
    header: int  # an index into rows


def read_table(blocks: Iterator[str], delimiter: str, column: str | None, dropped: Counter[str]) -> Iterator[Record]:
    """`delimiter` is what the file's name suggests; its content decides."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    lines, sample, size = _lines(blocks), [], 0
    while size < _SAMPLE and (line := next(lines, None)):
        sample.append(line)
        size += len(line)
    delimiters = dict.fromkeys([delimiter, ",", ";", "\t", "|"])
    if sample and (declared := re.fullmatch(r'"?sep=(.)"?\n', sample[0])):  # Excel's hint
        delimiters, sample[0] = {declared[1]: None}, "\n"
    known = {plain(column)} if column else KNOWN_COLUMNS
    layouts = [_layout(sample, candidate, known, complete=size < _SAMPLE) for candidate in delimiters]
    layout = max(layouts, key=lambda layout: _merit(layout, known))
    rows = _rows(chain(sample, lines), layout.delimiter, layout.quoted)
    if layout.header:
        dropped["title above the header"] += len(list(islice(rows, layout.header)))
    if (header := next(rows, None)) is None:
        return
    names = _names(header, known)
    # Marking numbers lets the rule tell the one column of words from the ids and labels beside it.
    numeric = {name for index, name in enumerate(names) if _is_numeric(layout, index) and len(names) > 1}
    for cells, number in rows:
        if len(cells) != len(names) and (len(cells) < _filled_width(header) or any(cells[len(names) :])):
            problem = f"the row has {len(cells)} cell{'s' * (len(cells) > 1)} and the header {len(names)}"
            raise BrokenRecord(number, f"{problem} (text with {layout.delimiter!r} or a line end in it needs quotes)")
        if cells[0].lstrip("\ufeff") == header.cells[0] and cells[1:] == header.cells[1:] and len(names) > 1:
            dropped["repeated header"] += 1
            continue
        row = {name: Numeral(cell) if name in numeric else cell for name, cell in zip(names, cells, strict=False)}
        yield Record(row, number, sum(map(len, cells)))


def _lines(blocks: Iterator[str]) -> Iterator[str]:
    start: list[str] = []  # of a line that runs over several blocks
    size = count = 0
    for block in blocks:
        for part in io.StringIO(block, newline="\n"):
            start.append(part)
            size += len(part)
            if size > MAX_RECORD:
                raise BrokenRecord(count + 1, TOO_LONG)
            if part.endswith("\n"):
                yield "".join(start)
                start, size, count = [], 0, count + 1
    if start:
        yield "".join(start)


def _rows(lines: Iterator[str], delimiter: str, quoted: bool, done: int = 0) -> Iterator[_Row]:
    """The rows that are not blank. `done` lines came before these."""
    taken: list[str] = []  # the lines of the current row

    def watched() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    needed_quotes = False
    try:
        quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        for cells in csv.reader(watched(), delimiter=delimiter, quoting=quoting, strict=True):
            if any(map(str.strip, cells)):
                yield _Row(cells, done + 1)
            needed_quotes = needed_quotes or len(taken) > 1
            done += len(taken)
            taken.clear()
    except csv.Error as error:
        if "field limit" in str(error):
            raise BrokenRecord(done + 1, f"{TOO_LONG}, or a quote is never closed") from None
        if delimiter != "\t" or needed_quotes or not quoted:
            problem = 'a quote is never closed, or one inside a quoted cell is not doubled ("")'
            raise BrokenRecord(done + 1, problem) from None
        yield from _rows(chain(taken, lines), delimiter, False, done)  # many TSV files have no quoting at all


def _layout(sample: list[str], delimiter: str, known: set[str] | frozenset[str], complete: bool) -> _Layout:
    rows: list[_Row] = []
    with suppress(BrokenRecord):  # the sample may end inside a cell, and reading proper reports real faults
        rows.extend(islice(_rows(iter(sample), delimiter, True), 200))
    quoted = delimiter != "\t" or not _has_bare_quotes(sample, complete)
    if not quoted:
        rows = list(islice(_rows(iter(sample), delimiter, False), 200))
    return _Layout(delimiter, quoted, rows, _find_header(rows, known))


def _has_bare_quotes(sample: list[str], complete: bool) -> bool:
    """Whether quotes in this TSV are ordinary characters, as no writer that quotes would leave them."""
    several_lines = False
    try:
        for cells in csv.reader(sample, delimiter="\t", strict=True):
            several_lines = several_lines or any("\n" in cell for cell in cells)
    except csv.Error as error:
        return not several_lines and (complete or "end of data" not in str(error))
    return False


def _find_header(rows: list[_Row], known: set[str] | frozenset[str]) -> int:
    """The first row that is not a title."""
    if not rows:
        return 0
    width = Counter(map(_filled_width, rows[len(rows) // 2 :])).most_common(1)[0][0]
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        if _has_known_name(row, known):
            # Further down, `question` may be a label. A title is narrower than the table, or set off by a blank line.
            above = rows[:index]
            if width == 1 or all(_filled(title) < _filled(row) for title in above) or row.line > above[-1].line + 1:
                return index
            break
    wide = (index for index, row in enumerate(rows[:_TITLE_ROWS]) if _filled_width(row) >= min(width, 2))
    return next(wide, 0)


def _merit(layout: _Layout, known: set[str] | frozenset[str]) -> tuple[bool, bool, float]:
    """A delimiter is right if it brings out a known name, splits the header, and gives rows as wide as the header."""
    if not layout.rows:
        return False, False, 0
    header, *rows = layout.rows[layout.header :]
    fitting = sum(len(row.cells) == len(header.cells) for row in rows)
    return _has_known_name(header, known), len(header.cells) > 1, fitting


def _names(header: _Row, known: set[str] | frozenset[str]) -> list[str]:
    names = [cell.strip().strip('"') or f"column {index + 1}" for index, cell in enumerate(header.cells)]
    if not _has_known_name(header, known) and any(_NUMBER.fullmatch(name) or name[-1] in ".!?" for name in names):
        raise BrokenRecord(header.line, "the first row looks like data: add a header row that calls one column text")
    for name, count in Counter(map(plain, names)).items():
        if count > 1 and (name in known or not _has_known_name(header, known)):
            raise BrokenRecord(header.line, f"{count} columns are called {name:.60}")
    return names


def _is_numeric(layout: _Layout, index: int) -> bool:
    cells = [cell for row in layout.rows[layout.header + 1 :] for cell in row.cells[index : index + 1] if cell]
    numbers = sum(len(cell) < 40 and bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return 0 < numbers == sum(plain(cell) not in ("na", "n/a", "nan", "null") for cell in cells)


def _has_known_name(row: _Row, known: set[str] | frozenset[str]) -> bool:
    return any(plain(cell).strip('"') in known for cell in row.cells)


def _filled(row: _Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _filled_width(row: _Row) -> int:
    return max(index + 1 for index, cell in enumerate(row.cells) if cell.strip())
