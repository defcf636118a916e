"""Read Parquet and Arrow files: only the columns that are needed, in batches of bounded size."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any, BinaryIO, Self

import pyarrow as pa
import pyarrow.parquet as pq

from lm_lightning.data.readers.base import BadRecord, Passage, ReadOptions, Row
from lm_lightning.data.readers.rows import RowFilter
from lm_lightning.errors import UserError, require

_ALL_GROUPS = range(2**62)
_BATCH_BYTES = 1 << 22
_BATCH_ROWS = 1024
_BUFFER_BYTES = 1 << 20


class ColumnarFile(ABC):
    """An open Parquet or Arrow file, with the methods of a `TextFile`. Its spans count row groups."""

    schema: pa.Schema

    def __init__(self, source: pa.NativeFile, name: str, options: ReadOptions) -> None:
        self.source, self.name, self.options = source, name, options

    @classmethod
    @contextmanager
    def open(cls, name: str, options: ReadOptions, remote: BinaryIO | None = None) -> Iterator[Self]:
        open_local = pa.memory_map if cls is Arrow else pa.OSFile
        try:
            with pa.PythonFile(remote, "r") if remote else open_local(name) as source:
                yield cls(source, name, options)
        except UnicodeDecodeError:
            raise UserError(f"{name} holds text that is not UTF-8: write it again") from None
        except (OSError, pa.ArrowException) as error:
            reason = " ".join(str(error).split())[:150]
            remedy = "Copy or download it again; in a clone, run git lfs pull"
            raise UserError(f"{name} cannot be read as {cls.__name__} ({reason}).\n{remedy}") from None

    @abstractmethod
    def sizes(self, columns: list[str]) -> Iterator[int]:
        """The uncompressed bytes of these columns in each row group."""

    @abstractmethod
    def _column_sizes(self) -> dict[str, int]:
        """The bytes of each column in the first row group."""

    @abstractmethod
    def _batches(self, groups: range, columns: list[str]) -> Iterator[Iterator[pa.RecordBatch]]:
        """For each of these row groups, its rows in batches."""

    @cached_property
    def row_filter(self) -> RowFilter:
        row_filter = RowFilter([_example_row(self.schema)], self.options, self.name, self._column_sizes())
        for column in row_filter.columns:
            is_unique = self.schema.names.count(column) == 1
            require(is_unique, f"{self.name} has several columns called {column}: keep only one")
        return row_filter

    def is_prose(self) -> bool:
        return False

    def columns(self) -> str:
        return self.row_filter.rule.description

    def cut(self, target_bytes: int) -> list[tuple[int, int, int]]:
        """Join consecutive row groups into spans. All but the last have at least `target_bytes` of text."""
        sizes = list(self.sizes(self.row_filter.rule.columns))
        spans, start, size = [], 0, 0
        for stop, group_size in enumerate(sizes, 1):
            size += group_size
            if size >= target_bytes or stop == len(sizes):
                spans.append((start, stop, size))
                start, size = stop, 0
        return spans

    def read(self, dropped: Counter[str]) -> Iterator[Passage]:
        return self.read_span(_ALL_GROUPS, dropped)

    def read_span(self, span: range, dropped: Counter[str]) -> Iterator[Passage]:
        return filter(None, self.read_every_row(span, dropped))

    def read_every_row(self, groups: range, dropped: Counter[str]) -> Iterator[Passage | None]:
        """Yield each row of these row groups as a document, or None if the row is left out."""
        row_filter = self.row_filter
        for index, batches in enumerate(self._batches(groups, row_filter.columns), groups.start):
            for number, row in enumerate(_as_rows(batches), 1):
                try:
                    text = row_filter.text(row, dropped)
                except BadRecord as error:
                    raise UserError(f"{self.name}, row group {index}, row {number}: {error}") from None
                yield None if text is None else Passage(text, True, True)

    def rows(self, expected: list[str]) -> Iterator[Row]:
        for batches in self._batches(_ALL_GROUPS, self.schema.names):
            for row in _as_rows(batches):
                yield {column: _without_nulls(value) for column, value in row.items()}


class Parquet(ColumnarFile):
    def __init__(self, source: pa.NativeFile, name: str, options: ReadOptions) -> None:
        super().__init__(source, name, options)
        # Without a buffer size, or with pre-buffering, a whole row group is held in memory however large it is.
        self.file = pq.ParquetFile(source, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
        self.schema = self.file.schema_arrow
        self.groups = [self.file.metadata.row_group(index) for index in range(self.file.num_row_groups)]

    def sizes(self, columns: list[str]) -> Iterator[int]:
        return (self._size(index, columns) for index in range(len(self.groups)))

    def byte_ranges(self, groups: range) -> Iterator[range]:
        """The bytes that reading these row groups will need, so that a remote file can fetch them together."""
        for index in groups:
            for chunk in self._chunks(index, self.row_filter.columns):
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                yield range(start, start + chunk.total_compressed_size)

    def _column_sizes(self) -> dict[str, int]:
        return {name: next(self.sizes([name]), 0) for name in self.schema.names}

    def _batches(self, groups: range, columns: list[str]) -> Iterator[Iterator[pa.RecordBatch]]:
        for index in range(len(self.groups))[groups.start : groups.stop]:
            rows = _batch_rows(self.groups[index].num_rows, self._size(index, columns))
            yield self.file.iter_batches(rows, [index], columns, use_threads=False)

    def _size(self, index: int, columns: list[str]) -> int:
        return sum(chunk.total_uncompressed_size for chunk in self._chunks(index, columns))

    def _chunks(self, index: int, columns: list[str]) -> list[pq.ColumnChunkMetaData]:
        """Where a row group stores these columns. A nested column has one chunk for each of its leaves."""
        group, prefixes = self.groups[index], tuple(f"{name}." for name in columns)
        chunks = map(group.column, range(group.num_columns))
        return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]


class Arrow(ColumnarFile):
    """`datasets` writes Arrow's stream format, and Feather its file format. A record batch counts as a row group."""

    def __init__(self, source: pa.NativeFile, name: str, options: ReadOptions) -> None:
        super().__init__(source, name, options)
        self.file = pa.ipc.open_file(source) if source.read(6) == b"ARROW1" else None
        self.schema = (self._stream() if self.file is None else self.file).schema

    def sizes(self, columns: list[str]) -> Iterator[int]:
        if self.file is None:
            return (batch.select(columns).nbytes for batch in self._stream())
        count = self.file.num_record_batches  # an estimate, because measuring would decompress every batch
        return (self.source.size() // count for _ in range(count))

    def _column_sizes(self) -> dict[str, int]:
        for first in self._groups(range(1)):
            first.validate(full=True)  # measuring a column follows its offsets
            return {name: column.nbytes for name, column in zip(self.schema.names, first.columns, strict=True)}
        return {}

    def _batches(self, groups: range, columns: list[str]) -> Iterator[Iterator[pa.RecordBatch]]:
        for whole in self._groups(groups):
            group = whole.select(columns)
            group.validate(full=True)  # Arrow trusts a file's offsets, and would crash on damaged ones
            rows = _batch_rows(len(group), group.nbytes)
            yield (group.slice(start, rows) for start in range(0, len(group), rows))

    def _groups(self, groups: range) -> Iterator[pa.RecordBatch]:
        if self.file is None:
            return islice(self._stream(), groups.start, groups.stop)
        return map(self.file.get_batch, range(self.file.num_record_batches)[groups.start : groups.stop])

    def _stream(self) -> pa.RecordBatchStreamReader:
        self.source.seek(0)
        return pa.ipc.open_stream(self.source)


def _as_rows(batches: Iterator[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    return (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))


def _batch_rows(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, rows * _BATCH_BYTES // max(1, size)))


def _example_row(fields: pa.Schema | pa.StructType) -> dict[str, Any]:
    """A row with a value of the right type in each field, so that a schema goes through the same rules as real rows."""

    def example(kind: pa.DataType) -> Any:
        if pa.types.is_dictionary(kind):
            return example(kind.value_type)
        if pa.types.is_struct(kind):
            return _example_row(kind)
        if pa.types.is_map(kind):
            return {}
        if hasattr(kind, "value_type"):  # any of the kinds of list
            return [example(kind.value_type)]
        if pa.types.is_null(kind):
            return None
        if "string" in str(kind):
            return "some text"
        return b"text" if "binary" in str(kind) else 0

    return {field.name: example(field.type) for field in fields}


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object all the fields that any object in its column has."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
