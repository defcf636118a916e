"""Parquet and Arrow: only the columns that are needed, in bounded batches."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from lm_lightning.data.readers.base import Passage, ReadOptions
from lm_lightning.data.readers.formats import format_of
from lm_lightning.data.readers.rows import NO_TEXT, BadValue, RowFilter, example_row
from lm_lightning.errors import UserError, require

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

_BATCH_BYTES = 1 << 22
_BATCH_ROWS = 1024


def read_parquet(
    file: str | Path | BinaryIO, row_groups: Sequence[int], options: ReadOptions, dropped: Counter[str], where: str
) -> Iterator[Passage]:
    """The documents of some row groups. A file object's own exceptions pass unchanged, and it is left open."""
    with _opened(file, where, "Parquet") as source:
        parquet = _parquet_file(source)
        rows = _row_filter(parquet.schema_arrow, options, where)
        for index in row_groups:
            group = parquet.metadata.row_group(index)
            batch_size = _batch_size(group.num_rows, _group_bytes(group, rows.columns))
            batches = parquet.iter_batches(batch_size, [index], rows.columns, use_threads=False)
            yield from _passages(batches, rows, dropped, f"{where}, row group {index}")


def read_arrow(
    file: Path | BinaryIO, part: slice, options: ReadOptions, dropped: Counter[str], where: str
) -> Iterator[Passage]:
    """The documents of some record batches."""
    with _opened(file, where, "Arrow") as source:
        reader = _arrow_reader(source)
        rows = _row_filter(reader.schema, options, where)
        batches: Iterable[pa.RecordBatch]
        if hasattr(reader, "get_batch"):
            batches = map(reader.get_batch, range(reader.num_record_batches)[part])
        else:
            batches = islice(reader, part.start, part.stop)
        for index, whole in enumerate(batches, part.start or 0):
            batch = whole.select(rows.columns)
            batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on damaged ones
            step = _batch_size(len(batch), batch.nbytes)
            slices = (batch.slice(start, step) for start in range(0, len(batch), step))
            yield from _passages(slices, rows, dropped, f"{where}, batch {index}")


def survey(path: Path, options: ReadOptions) -> tuple[RowFilter, list[int]]:
    """A file's rule, and the rough bytes of text in each row group or record batch, from its metadata."""
    if format_of(path) == "parquet":
        with _opened(path, str(path), "Parquet") as source:
            parquet = _parquet_file(source)
            rows = _row_filter(parquet.schema_arrow, options, str(path))
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            return rows, [_group_bytes(group, rows.rule.columns) for group in groups]
    with _opened(path, str(path), "Arrow") as source:
        reader = _arrow_reader(source)
        rows = _row_filter(reader.schema, options, str(path))
        if hasattr(reader, "get_batch"):  # these batches may be compressed, and costly to measure
            return rows, [source.size() // max(1, reader.num_record_batches)] * reader.num_record_batches
        return rows, [batch.select(rows.rule.columns).nbytes for batch in reader]


def _passages(
    batches: Iterable["pa.RecordBatch"], rows: RowFilter, dropped: Counter[str], where: str
) -> Iterator[Passage]:
    done = 0
    for batch in batches:
        if (strings := _plain_strings(batch, rows)) is not None:
            for text in strings:
                if text and not text.isspace():
                    yield Passage(text, True, True)
                else:
                    dropped[NO_TEXT] += 1
        else:
            for number, row in enumerate(batch.to_pylist(maps_as_pydicts="lossy"), done + 1):
                try:
                    text = rows.text(row, dropped)
                except BadValue as error:
                    raise UserError(f"{where}, row {number}: {error}") from None
                if text is not None:
                    yield Passage(text, True, True)
        done += len(batch)


def pack_groups(sizes: list[int], target: int) -> list[tuple[int, int, int]]:
    """The start, stop and size of runs of row groups, each of `target` or more but for the last."""
    packs, start, size = [], 0, 0
    for stop, group in enumerate(sizes, 1):
        size += group
        if size >= target or stop == len(sizes):
            packs.append((start, stop, size))
            start, size = stop, 0
    return packs


def _plain_strings(batch: "pa.RecordBatch", rows: RowFilter) -> list[str | None] | None:
    """The fast path: one column of strings and no score, so that no row need become a dict."""
    keys, *others = rows.rule.paths
    if others or len(keys) > 1 or rows.min_score is not None:
        return None
    column = batch.column(keys[0])
    return column.to_pylist() if str(column.type) in ("string", "large_string", "string_view") else None


def _row_filter(schema: "pa.Schema", options: ReadOptions, where: str) -> RowFilter:
    rows = RowFilter([example_row(schema)], options, where)
    for name in rows.columns:
        require(schema.names.count(name) == 1, f"{where} has several columns called {name}: rename all but one")
    return rows


def _batch_size(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, rows * _BATCH_BYTES // max(1, size)))


def _group_bytes(group: "pq.RowGroupMetaData", columns: list[str]) -> int:
    prefixes = tuple(f"{name}." for name in columns)
    chunks = map(group.column, range(group.num_columns))
    return sum(chunk.total_uncompressed_size for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))


def _parquet_file(source: Any) -> "pq.ParquetFile":
    import pyarrow.parquet as pq

    # Without a buffer size, or with pre-buffering, a whole row group is held in memory however large it is.
    return pq.ParquetFile(source, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True)


def _arrow_reader(source: Any) -> "pa.RecordBatchFileReader | pa.RecordBatchStreamReader":
    """`datasets` writes Arrow's stream format, and Feather its file format, under the same extension."""
    import pyarrow as pa

    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    return pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)


class _Watched:
    """Remembers a file object's failure, since pyarrow reports damaged data with the same OSError."""

    closed = False  # pyarrow asks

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
        """The file is the caller's to close."""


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
