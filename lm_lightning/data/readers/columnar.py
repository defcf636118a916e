"""Readers for Parquet and Arrow files. They read only the needed columns, in batches of bounded size.

An Arrow file's record batches are treated as its row groups.
"""

import io
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from lm_lightning.data.readers.base import Passage, ReadOptions
from lm_lightning.data.readers.formats import format_of
from lm_lightning.data.readers.rows import BadValue, RowFilter, example_row
from lm_lightning.errors import UserError, require

ALL_GROUPS = range(2**62)
_BATCH_BYTES = 1 << 22
_BATCH_ROWS = 1024
_BUFFER_BYTES = 1 << 20


class Parquet:
    """An open Parquet file."""

    def __init__(self, source: pa.NativeFile) -> None:
        # Without a buffer size, or with pre-buffering, a whole row group is held in memory however large it is.
        self.file = pq.ParquetFile(source, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
        self.schema = self.file.schema_arrow
        self.groups = [self.file.metadata.row_group(index) for index in range(self.file.num_row_groups)]

    def sizes(self, columns: list[str]) -> Iterator[int]:
        """The uncompressed bytes of these columns in each row group. Only the footer is read."""
        return (self._size(index, columns) for index in range(len(self.groups)))

    def column_sizes(self) -> dict[str, int]:
        """The bytes of each column in the first row group."""
        return {name: next(self.sizes([name]), 0) for name in self.schema.names}

    def batches(self, groups: range, columns: list[str]) -> Iterator[tuple[int, Iterator[pa.RecordBatch]]]:
        """Yield each row group's index and its rows."""
        for index in range(len(self.groups))[groups.start : groups.stop]:
            rows = _batch_rows(self.groups[index].num_rows, self._size(index, columns))
            yield index, self.file.iter_batches(rows, [index], columns, use_threads=False)

    def byte_ranges(self, groups: range, columns: list[str]) -> Iterator[range]:
        for chunk in (chunk for index in groups for chunk in self._chunks(index, columns)):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            yield range(start, start + chunk.total_compressed_size)

    def _size(self, index: int, columns: list[str]) -> int:
        return sum(chunk.total_uncompressed_size for chunk in self._chunks(index, columns))

    def _chunks(self, index: int, columns: list[str]) -> list[pq.ColumnChunkMetaData]:
        """Where a row group stores these columns. A nested column has one chunk for each of its leaves."""
        group, prefixes = self.groups[index], tuple(f"{name}." for name in columns)
        chunks = map(group.column, range(group.num_columns))
        return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]


class Arrow:
    """An open Arrow file. `datasets` writes the stream format, and Feather the file format, under one extension."""

    def __init__(self, source: pa.NativeFile) -> None:
        self.source = source
        source.seek(0)
        self.file = pa.ipc.open_file(source) if source.read(6) == b"ARROW1" else None
        self.schema = (self._stream() if self.file is None else self.file).schema

    def sizes(self, columns: list[str]) -> Iterator[int]:
        if self.file is None:
            return (batch.select(columns).nbytes for batch in self._stream())
        count = self.file.num_record_batches  # an estimate, because measuring would decompress every batch
        return (self.source.size() // count for _ in range(count))

    def column_sizes(self) -> dict[str, int]:
        for first in self._groups(range(1)):
            first.validate(full=True)  # measuring a column follows its offsets
            return {name: column.nbytes for name, column in zip(self.schema.names, first.columns, strict=True)}
        return {}

    def batches(self, groups: range, columns: list[str]) -> Iterator[tuple[int, Iterator[pa.RecordBatch]]]:
        for index, whole in enumerate(self._groups(groups), groups.start):
            group = whole.select(columns)
            group.validate(full=True)  # Arrow trusts a file's offsets, and would crash on damaged ones
            rows = _batch_rows(len(group), group.nbytes)
            yield index, (group.slice(start, rows) for start in range(0, len(group), rows))

    def _groups(self, groups: range) -> Iterator[pa.RecordBatch]:
        if self.file is None:
            return islice(self._stream(), groups.start, groups.stop)
        return map(self.file.get_batch, range(self.file.num_record_batches)[groups.start : groups.stop])

    def _stream(self) -> pa.RecordBatchStreamReader:
        self.source.seek(0)
        return pa.ipc.open_stream(self.source)


@contextmanager
def open_table(file: Path | BinaryIO, name: str) -> Iterator[Any]:
    """Yield a `Parquet` or an `Arrow`, as `name` implies. A file object stays open, and its own exceptions pass."""
    kind = Parquet if format_of(name) == "parquet" else Arrow
    watched = None if isinstance(file, Path) else _Watched(file)
    open_path = pa.OSFile if kind is Parquet else pa.memory_map
    try:
        with pa.PythonFile(watched, mode="r") if watched else open_path(str(file)) as source:
            yield kind(source)
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        if watched and watched.failure:
            raise watched.failure from watched.failure.__cause__
        require(not isinstance(error, UnicodeDecodeError), f"{name} holds text that is not UTF-8: write it again")
        reason = " ".join(str(error).split())[:150]
        remedy = "Copy or download it again; in a clone, run git lfs pull"
        raise UserError(f"{name} cannot be read as {kind.__name__} ({reason}).\n{remedy}") from None


def row_filter(table: Parquet | Arrow, options: ReadOptions, name: str) -> RowFilter:
    rows = RowFilter([example_row(table.schema)], options, name, table.column_sizes())
    for column in rows.columns:
        require(table.schema.names.count(column) == 1, f"{name} has several columns called {column}: keep only one")
    return rows


def read_groups(
    file: Path | BinaryIO,
    name: str,
    groups: range,
    options: ReadOptions,
    dropped: Counter[str],
    preload: Callable[[Iterator[range]], None] | None = None,
) -> Iterator[Passage | None]:
    """Yield each row of some row groups as a document, or None if the row is left out.

    `preload` is told which bytes of a Parquet file will be read, so that a remote file can fetch them together.
    """
    with open_table(file, name) as table:
        rows = row_filter(table, options, name)
        if preload:
            preload(table.byte_ranges(groups, rows.columns))
        for index, batches in table.batches(groups, rows.columns):
            for number, row in enumerate(_as_rows(batches), 1):
                try:
                    text = rows.text(row, dropped)
                except BadValue as error:
                    raise UserError(f"{name}, row group {index}, row {number}: {error}") from None
                yield None if text is None else Passage(text, True, True)


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield every row of a Parquet or Arrow file, with all its columns."""
    with open_table(path, str(path)) as table:
        for _, batches in table.batches(ALL_GROUPS, table.schema.names):
            yield from _as_rows(batches)


def pack_groups(sizes: list[int], target: int) -> list[tuple[int, int, int]]:
    """Join consecutive row groups into (start, stop, size) ranges. All but the last have at least `target` bytes."""
    packs, start, size = [], 0, 0
    for stop, group in enumerate(sizes, 1):
        size += group
        if size >= target or stop == len(sizes):
            packs.append((start, stop, size))
            start, size = stop, 0
    return packs


def _as_rows(batches: Iterator[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    return (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))


def _batch_rows(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, rows * _BATCH_BYTES // max(1, size)))


class _Watched(io.RawIOBase):
    """Records a file object's own exception. pyarrow raises OSError for damaged data, so the type cannot tell."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        try:
            blocks = [self.file.read(size)]
            while blocks[-1] and (size := size - len(blocks[-1])) > 0:  # pyarrow takes a short read for the file's end
                blocks.append(self.file.read(size))
        except Exception as error:
            self.failure = error
            raise
        return b"".join(blocks)
