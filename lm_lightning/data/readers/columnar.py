"""Readers for Parquet and Arrow files. They read only the needed columns, in batches of bounded size."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from lm_lightning.data.readers.base import Passage, ReadOptions
from lm_lightning.data.readers.formats import format_of
from lm_lightning.data.readers.rows import NO_TEXT, BadValue, RowFilter, example_row
from lm_lightning.errors import UserError, require

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

_BATCH_BYTES = 1 << 22
_BATCH_ROWS = 1024
_BUFFER_BYTES = 1 << 20


class RowGroup(NamedTuple):
    """The size of a Parquet row group. Bytes are uncompressed."""

    rows: int
    text_bytes: int
    all_bytes: int


def read_parquet(
    file: str | Path | BinaryIO,
    row_groups: Sequence[int],
    options: ReadOptions,
    dropped: Counter[str],
    where: str,
    preload: Callable[[list[range]], None] | None = None,
) -> Iterator[Passage]:
    """Yield the documents of some row groups. A file object is left open, and its own exceptions pass unchanged.

    `preload` is told which byte ranges will be read, so that a remote file can fetch them together.
    """
    return filter(None, parquet_rows(file, row_groups, options, dropped, where, preload))


def parquet_rows(
    file: str | Path | BinaryIO,
    row_groups: Sequence[int],
    options: ReadOptions,
    dropped: Counter[str],
    where: str,
    preload: Callable[[list[range]], None] | None = None,
) -> Iterator[Passage | None]:
    """Like `read_parquet`, with one item for every row: None if the row is left out."""
    with _opened(file, where, "Parquet") as source:
        parquet = _parquet_file(source)
        rows = _parquet_filter(parquet, options, where)
        chunks = {index: _column_chunks(parquet.metadata.row_group(index), rows.columns) for index in row_groups}
        if preload:
            preload([_byte_range(chunk) for group in chunks.values() for chunk in group])
        for index in row_groups:
            batch_size = _batch_size(parquet.metadata.row_group(index).num_rows, _uncompressed(chunks[index]))
            batches = parquet.iter_batches(batch_size, [index], rows.columns, use_threads=False)
            yield from _rows(batches, rows, dropped, f"{where}, row group {index}")


def read_arrow(
    file: Path | BinaryIO, batches: slice, options: ReadOptions, dropped: Counter[str], where: str
) -> Iterator[Passage]:
    """Yield the documents of some record batches."""
    with _opened(file, where, "Arrow") as source:
        rows = _arrow_filter(source, options, where)
        for index, whole in enumerate(_arrow_batches(_arrow_reader(source), batches), batches.start or 0):
            batch = whole.select(rows.columns)
            batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on damaged ones
            step = _batch_size(len(batch), batch.nbytes)
            slices = (batch.slice(start, step) for start in range(0, len(batch), step))
            yield from filter(None, _rows(slices, rows, dropped, f"{where}, batch {index}"))


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield every row of a Parquet or Arrow file, with all its columns."""
    is_parquet = format_of(path) == "parquet"
    with _opened(path, str(path), "Parquet" if is_parquet else "Arrow") as source:
        reader = _parquet_file(source) if is_parquet else _arrow_reader(source)
        for batch in reader.iter_batches(_BATCH_ROWS) if is_parquet else reader.read_all().to_batches(_BATCH_ROWS):
            batch.validate(full=True)
            yield from batch.to_pylist(maps_as_pydicts="lossy")


def survey_parquet(file: Path | BinaryIO, options: ReadOptions, where: str) -> tuple[RowFilter, list[RowGroup]]:
    """Return the file's row filter and the sizes of its row groups. Reads only the footer."""
    with _opened(file, where, "Parquet") as source:
        parquet = _parquet_file(source)
        rows = _parquet_filter(parquet, options, where)
        return rows, [
            RowGroup(group.num_rows, _uncompressed(_column_chunks(group, rows.rule.columns)), group.total_byte_size)
            for group in map(parquet.metadata.row_group, range(parquet.num_row_groups))
        ]


def survey(path: Path, options: ReadOptions) -> tuple[RowFilter, list[int]]:
    """Return the file's row filter and the approximate bytes of text in each row group or record batch."""
    if format_of(path) == "parquet":
        rows, groups = survey_parquet(path, options, str(path))
        return rows, [group.text_bytes for group in groups]
    with _opened(path, str(path), "Arrow") as source:
        rows = _arrow_filter(source, options, str(path))
        reader = _arrow_reader(source)
        if hasattr(reader, "get_batch"):  # these batches may be compressed, and costly to measure
            return rows, [source.size() // max(1, reader.num_record_batches)] * reader.num_record_batches
        return rows, [batch.select(rows.rule.columns).nbytes for batch in reader]


def pack_groups(sizes: list[int], target: int) -> list[tuple[int, int, int]]:
    """Join consecutive row groups into (start, stop, size) ranges. All but the last have at least `target` bytes."""
    packs, start, size = [], 0, 0
    for stop, group in enumerate(sizes, 1):
        size += group
        if size >= target or stop == len(sizes):
            packs.append((start, stop, size))
            start, size = stop, 0
    return packs


def _rows(
    batches: Iterable["pa.RecordBatch"], rows: RowFilter, dropped: Counter[str], where: str
) -> Iterator[Passage | None]:
    done = 0
    for batch in batches:
        if (strings := _plain_strings(batch, rows)) is not None:
            for text in strings:
                if text and not text.isspace():
                    yield Passage(text, True, True)
                else:
                    dropped[NO_TEXT] += 1
                    yield None
        else:
            for number, row in enumerate(batch.to_pylist(maps_as_pydicts="lossy"), done + 1):
                try:
                    text = rows.text(row, dropped)
                except BadValue as error:
                    raise UserError(f"{where}, row {number}: {error}") from None
                yield None if text is None else Passage(text, True, True)
        done += len(batch)


def _plain_strings(batch: "pa.RecordBatch", rows: RowFilter) -> list[str | None] | None:
    """The fast path for one column of strings and no score, which builds no dict per row. None if it does not apply."""
    if rows.plain_column is None:
        return None
    column = batch.column(rows.plain_column)
    return column.to_pylist() if str(column.type) in ("string", "large_string", "string_view") else None


def _parquet_filter(parquet: "pq.ParquetFile", options: ReadOptions, where: str) -> RowFilter:
    schema, sizes = parquet.schema_arrow, {}
    if parquet.num_row_groups:
        sizes = {name: _uncompressed(_column_chunks(parquet.metadata.row_group(0), [name])) for name in schema.names}
    return _row_filter(schema, sizes, options, where)


def _arrow_filter(source: Any, options: ReadOptions, where: str) -> RowFilter:
    reader = _arrow_reader(source)
    first = next(_arrow_batches(reader, slice(1)), None)
    sizes = {}
    if first is not None:
        first.validate(full=True)  # measuring a column follows its offsets
        sizes = {name: column.nbytes for name, column in zip(first.schema.names, first.columns, strict=True)}
    return _row_filter(reader.schema, sizes, options, where)


def _row_filter(schema: "pa.Schema", sizes: dict[str, int], options: ReadOptions, where: str) -> RowFilter:
    """`sizes` has each column's bytes in the first row group or batch, which show whether the main text is read."""
    rows = RowFilter([example_row(schema)], options, where, sizes)
    for name in rows.columns:
        require(schema.names.count(name) == 1, f"{where} has several columns called {name}: rename all but one")
    return rows


def _batch_size(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, rows * _BATCH_BYTES // max(1, size)))


def _column_chunks(group: "pq.RowGroupMetaData", columns: list[str]) -> list["pq.ColumnChunkMetaData"]:
    """Find where a row group stores these columns. A nested column has one chunk for each of its leaves."""
    prefixes = tuple(f"{name}." for name in columns)
    chunks = map(group.column, range(group.num_columns))
    return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]


def _uncompressed(chunks: list["pq.ColumnChunkMetaData"]) -> int:
    return sum(chunk.total_uncompressed_size for chunk in chunks)


def _byte_range(chunk: "pq.ColumnChunkMetaData") -> range:
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    return range(start, start + chunk.total_compressed_size)


def _parquet_file(source: Any) -> "pq.ParquetFile":
    import pyarrow.parquet as pq

    # Without a buffer size, or with pre-buffering, a whole row group is held in memory however large it is.
    return pq.ParquetFile(source, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)


def _arrow_reader(source: Any) -> "pa.RecordBatchFileReader | pa.RecordBatchStreamReader":
    """`datasets` writes Arrow's stream format, and Feather its file format, under the same extension."""
    import pyarrow as pa

    source.seek(0)
    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    return pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)


def _arrow_batches(reader: Any, batches: slice) -> Iterator["pa.RecordBatch"]:
    if hasattr(reader, "get_batch"):
        return map(reader.get_batch, range(reader.num_record_batches)[batches])
    return islice(reader, batches.start, batches.stop)


class _Watched:
    """Records a file object's own exception. pyarrow raises OSError for damaged data, so the type cannot tell."""

    closed = False  # pyarrow requires this attribute

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.failure: Exception | None = None

    def _call(self, method: str, *arguments: int) -> Any:
        try:
            return getattr(self.file, method)(*arguments)
        except Exception as error:
            self.failure = error
            raise

    def read(self, size: int = -1) -> bytes:
        parts = [self._call("read", size)]
        while parts[-1] and (size := size - len(parts[-1])) > 0:  # pyarrow takes a short read for the end of the file
            parts.append(self._call("read", size))
        return b"".join(parts)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._call("seek", offset, whence)

    def tell(self) -> int:
        return self._call("tell")

    def close(self) -> None:
        """Do nothing: the caller closes the file."""


@contextmanager
def _opened(file: str | Path | BinaryIO, where: str, kind: str) -> Iterator[Any]:
    import pyarrow as pa

    watched = None if isinstance(file, str | Path) else _Watched(file)
    try:
        if watched:
            yield pa.PythonFile(watched, mode="r")
        else:
            with (pa.memory_map if kind == "Arrow" else pa.OSFile)(str(file)) as source:
                yield source
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        if watched and watched.failure:
            raise watched.failure from watched.failure.__cause__
        if isinstance(error, UnicodeDecodeError):
            raise UserError(f"{where} holds text that is not UTF-8: write it again from decoded text") from None
        reason = " ".join(str(error).split())[:150]
        raise UserError(
            f"{where} cannot be read as {kind} ({reason}).\nCopy or download it again; in a clone, run git lfs pull"
        ) from None
