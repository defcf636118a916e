"""One file of any format: cut it into pieces, and read a piece as passages."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, pairwise
from pathlib import Path
from typing import BinaryIO

from lm_lightning.data.readers import columnar, cuts, decoding
from lm_lightning.data.readers.base import BrokenRecord, Passage, Piece, ReadOptions, Record
from lm_lightning.data.readers.formats import COLUMNAR, RECORDS, format_of
from lm_lightning.data.readers.json_records import read_json, read_json_file
from lm_lightning.data.readers.rows import NO_TEXT, BadValue, RowFilter
from lm_lightning.data.readers.tables import read_table
from lm_lightning.errors import UserError, require

_SAMPLE_ROWS = 1000
_SAMPLE_SIZE = 1 << 20
_COMPRESSION_RATIO = 3  # typical of text


def is_prose(path: str | Path, options: ReadOptions) -> bool:
    """Whether the file is one document of running text. Only a `.json` file is opened, and depends on `options`."""
    if format_of(path) != "json":
        return format_of(path) not in RECORDS
    with _opened(path) as file, _naming_lines(str(path)):
        return _parse(file, str(path), options, Counter())[0] is None


def describe_columns(path: str | Path, options: ReadOptions) -> str | None:
    """The columns that the text comes from, such as `question + answer`. None for prose, or if there are no rows."""
    if format_of(path) in COLUMNAR:
        return columnar.survey(Path(path), options)[0].rule.description
    rows = _row_filter_of(Path(path), options)
    return rows.rule.description if rows else None


def split_file(path: str | Path, options: ReadOptions, target_bytes: int) -> list[Piece]:
    """Pieces of about `target_bytes` that cover the file in order, or one if it cannot be entered in the middle."""
    path = Path(path)
    if format_of(path) in COLUMNAR:
        return [Piece(path, *pack) for pack in columnar.pack_groups(columnar.survey(path, options)[1], target_bytes)]
    with _opened(path) as file:
        size = path.stat().st_size
        if decoding.compression_of(file.read(8)):
            return [Piece(path, 0, size, size * _COMPRESSION_RATIO)]
        offsets = [0, size]
        if size > target_bytes:
            codec, mark = _encoding_of(file, path, options)
            file.seek(mark)
            if is_prose(path, options):
                offsets = cuts.byte_cuts(file, size, codec, target_bytes + mark, cuts.cut_prose)
            elif format_of(path) in ("json", "jsonl") and file.read(256).decode(codec, "ignore").lstrip()[:1] == "{":
                offsets = cuts.byte_cuts(file, size, codec, target_bytes + mark, cuts.cut_records)
    return [Piece(path, start, stop, stop - start) for start, stop in pairwise(offsets)]


def read_piece(piece: Piece, options: ReadOptions, dropped: Counter[str]) -> Iterator[Passage]:
    """The text of a piece, in flat memory. Rows that are left out are counted in `dropped`, by reason."""
    path, name = piece.path, str(piece.path)
    if format_of(path) == "parquet":
        yield from columnar.read_parquet(path, range(piece.start, piece.stop), options, dropped, name)
    elif format_of(path) == "arrow":
        yield from columnar.read_arrow(path, slice(piece.start, piece.stop), options, dropped, name)
    else:
        with _opened(path) as file:
            size = path.stat().st_size
            require(piece.stop <= size, f"{name} changed while it was being read: run the command again")
            if (piece.start, piece.stop) == (0, size):
                yield from read_stream(file, name, options, dropped)
            else:
                yield from _read_range(file, piece, piece.stop == size, options, dropped)


def read_stream(file: BinaryIO, name: str, options: ReadOptions, dropped: Counter[str]) -> Iterator[Passage]:
    """The text of a whole file other than Parquet, in the format that `name` implies.

    The file object's own exceptions pass unchanged, and it is left open. Only Arrow needs it to seek.
    """
    if format_of(name) == "arrow":
        yield from columnar.read_arrow(file, slice(None), options, dropped, name)
        return
    with _naming_lines(name):
        records, text = _parse(file, name, options, dropped)
        if records is None:
            yield from _prose(text, True, True, name, options, dropped)
        elif sample := _sample(records):
            rows = RowFilter([record.row for record in sample], options, name)
            yield from _documents(chain(sample, records), rows, dropped)


def _read_range(
    file: BinaryIO, piece: Piece, at_end: bool, options: ReadOptions, dropped: Counter[str]
) -> Iterator[Passage]:
    name = str(piece.path)
    codec, mark = _encoding_of(file, piece.path, options)

    def text(start: int, stop: int) -> Iterator[str]:
        start = file.seek(max(start, mark))
        return decoding.decode(decoding.read_blocks(file, max(0, stop - start)), codec, name, start)

    if rows := _row_filter_of(piece.path, options):  # from the top of the file, so that every piece has the same rule
        with _naming_lines(name, lambda: sum(block.count("\n") for block in text(0, piece.start))):
            yield from _documents(read_json(text(piece.start, piece.stop)), rows, dropped)
    else:
        yield from _prose(text(piece.start, piece.stop), piece.start == 0, at_end, name, options, dropped)


def _parse(
    file: BinaryIO, name: str, options: ReadOptions, dropped: Counter[str]
) -> tuple[Iterator[Record] | None, Iterator[str]]:
    """A file's records; or None, and its text."""
    text = decoding.read_text(file, name, options.encoding)
    match format_of(name):
        case "json":
            return read_json_file(text, options.column)
        case "jsonl":
            return read_json(text), text
        case "csv" | "tsv" as kind:
            return read_table(text, "," if kind == "csv" else "\t", options.column, dropped), text
    return None, text


def _prose(
    blocks: Iterator[str], first: bool, last: bool, name: str, options: ReadOptions, dropped: Counter[str]
) -> Iterator[Passage]:
    require(options.min_score is None, f"{name} is plain text and has no scores: leave it out, or drop min_score")
    for text, ends in cuts.passages_of(blocks):
        if first and last and ends and not text.strip():
            dropped[NO_TEXT] += 1
        else:
            yield Passage(text, first, last and ends)
        first = False


def _documents(records: Iterator[Record], rows: RowFilter, dropped: Counter[str]) -> Iterator[Passage]:
    for record in records:
        try:
            text = rows.text(record.row, dropped)
        except BadValue as error:
            raise BrokenRecord(record.line, str(error)) from None
        if text is not None:
            yield Passage(text, True, True)


def _sample(records: Iterator[Record]) -> list[Record]:
    sample: list[Record] = []
    size = 0
    while len(sample) < _SAMPLE_ROWS and size < _SAMPLE_SIZE and (record := next(records, None)):
        sample.append(record)
        size += record.size
    return sample


def _row_filter_of(path: Path, options: ReadOptions) -> RowFilter | None:
    with _opened(path) as file, _naming_lines(str(path)):
        records, _ = _parse(file, str(path), options, Counter())
        sample = _sample(records) if records else []
    return RowFilter([record.row for record in sample], options, str(path)) if sample else None


def _encoding_of(file: BinaryIO, path: Path, options: ReadOptions) -> decoding.Encoding:
    file.seek(0)
    return decoding.detect_encoding(file.read(decoding.BLOCK), str(path), options.encoding)


@contextmanager
def _opened(path: str | Path) -> Iterator[BinaryIO]:
    try:
        with Path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}): check the file and its permissions") from None


@contextmanager
def _naming_lines(name: str, lines_before: Callable[[], int] = int) -> Iterator[None]:
    """Lines before a piece are counted only when something is wrong, as that means reading them."""
    try:
        yield
    except BrokenRecord as error:
        raise UserError(
            f"{name}, line {lines_before() + error.line}: {error.problem}. Mend that line, or leave the file out"
        ) from None
