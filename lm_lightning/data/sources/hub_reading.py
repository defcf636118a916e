"""Reading a large file on the Hub a little at a time: as a seekable file object, and span by span."""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from threading import Lock

from lm_lightning.data.background import check_cancelled, map_ahead, start
from lm_lightning.data.cache import CacheFolder, digest
from lm_lightning.data.readers import Passage
from lm_lightning.data.sources.collection import Span
from lm_lightning.data.sources.hub_client import HubClient

BLOCK_BYTES = 2**22
PARALLEL_REQUESTS = 8
GAP_BYTES = 2**18
"""Downloading a gap of this size between two ranges is cheaper than making a second request."""
PRELOAD_BYTES = 2**25
TAIL_BYTES = 2**16
"""pyarrow looks for a Parquet footer by reading this much from the end of the file."""


class RemoteFile(io.BufferedIOBase):
    """A file on the Hub, downloaded in blocks as it is read.

    Blocks go through the cache folder, so ranks that read the same file download it once.
    """

    def __init__(self, client: HubClient, cache: CacheFolder, commit: str, path: str, size: int) -> None:
        self.client, self.cache, self.commit, self.path, self.size = client, cache, commit, path, size
        self.position = 0
        self._preloaded: list[tuple[int, bytes]] = []  # offsets, each with the bytes from there on
        self._block = (0, b"")
        self._blocks_read = 0
        self._requested: set[int] = set()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def read(self, size: int | None = -1) -> bytes:
        stop = self.size if size is None or size < 0 else min(self.size, self.position + size)
        chunks = []
        while self.position < stop:
            offset, data = self._in_memory(self.position) or self._read_block(self.position // BLOCK_BYTES)
            chunks.append(data[self.position - offset : stop - offset])
            self.position += len(chunks[-1])
        return b"".join(chunks)

    read1 = read

    def preload_footer(self) -> None:
        """Load a Parquet footer, which can take megabytes. It is downloaded once and then kept in the cache."""
        offset = max(0, self.size - TAIL_BYTES)
        data = self._cached(offset, self.size)
        footer = self.size - 8 - int.from_bytes(data[-8:-4], "little")
        if data.endswith(b"PAR1") and 0 <= footer < offset:
            offset, data = footer, self._cached(footer, offset) + data
        self._preloaded.append((offset, data))

    def preload(self, ranges: Iterable[range]) -> None:
        """Download these ranges in a few parallel requests, unless they are too large to hold in memory."""
        merged: list[range] = []
        for each in sorted(ranges, key=lambda each: each.start):
            if merged and each.start - merged[-1].stop <= GAP_BYTES:
                merged[-1] = range(merged[-1].start, each.stop)
            elif not self._in_memory(each.start):
                merged.append(each)

        def fetch(wanted: range) -> tuple[int, bytes]:
            return wanted.start, self.client.read_range(self.commit, self.path, wanted.start, len(wanted))

        if sum(map(len, merged)) <= PRELOAD_BYTES and all(each.stop <= self.size for each in merged):
            self._preloaded += map_ahead(fetch, merged, PARALLEL_REQUESTS)

    def _in_memory(self, position: int) -> tuple[int, bytes] | None:
        held = (*self._preloaded, self._block)
        return next(((offset, data) for offset, data in held if offset <= position < offset + len(data)), None)

    def _read_block(self, index: int) -> tuple[int, bytes]:
        """Read a block, and download ahead. The read-ahead starts at zero and grows, so short reads fetch little."""
        ahead = min(PARALLEL_REQUESTS, self._blocks_read // 4)
        self._blocks_read += 1
        for following in range(index + 1, index + 1 + ahead):
            if following not in self._requested and following * BLOCK_BYTES < self.size:
                self._requested.add(following)
                start(self._cached_block, following)  # if this fails, the block is requested again when it is needed
        self._block = index * BLOCK_BYTES, self._cached_block(index)
        return self._block

    def _cached_block(self, index: int) -> bytes:
        return self._cached(index * BLOCK_BYTES, min(self.size, (index + 1) * BLOCK_BYTES))

    def _cached(self, begin: int, end: int) -> bytes:
        key = digest(self.client.repo, self.commit, self.path, begin, end)
        return self.cache.download(key, lambda: self.client.read_range(self.commit, self.path, begin, end - begin))


class SequentialReader:
    """Serves the spans of a file that must be decoded in order, such as a `.json.gz` or one huge row group.

    The decoder stays open between spans, and passes over those that other ranks tokenise. An earlier span restarts it.

    Args:
        spans: All spans of the file, in order.
        entries: The positions at which decoding can start: 0, and the first row of each row group.
        decode: Given an entry, yields (length, passage) from there on. Lengths are in the spans' units. A row that is
            left out has None as its passage, and is counted.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        entries: Sequence[int],
        decode: Callable[[int, Counter[str]], Iterator[tuple[int, Passage | None]]],
    ) -> None:
        self.spans, self.entries, self.decode = spans, entries, decode
        self._lock = Lock()
        self._waiting: dict[Future[tuple[list[Passage], Counter[str]]], Span] = {}
        self._decoder: Iterator[tuple[Span, list[Passage], Counter[str]]] | None = None
        self._position = 0

    def read(self, span: Span, dropped: Counter[str]) -> list[Passage]:
        """Return a span's text. Threads may ask in any order. Whichever decodes a span hands it over."""
        result: Future[tuple[list[Passage], Counter[str]]] = Future()
        self._waiting[result] = span
        try:
            while not result.done():
                with self._lock:
                    if not result.done():
                        self._decode_next_span()
        finally:
            self._waiting.pop(result, None)
        passages, left_out = result.result()
        dropped.update(left_out)
        return passages

    def _decode_next_span(self) -> None:
        check_cancelled()
        first = min(span.start for span in self._waiting.copy().values())
        entry = max(entry for entry in self.entries if entry <= first)
        decoder, self._decoder = self._decoder, None  # a generator that has raised an exception cannot continue
        if decoder is None or not entry <= self._position <= first:
            decoder = self._spans_from(entry)
        span, passages, dropped = next(decoder)
        self._decoder, self._position = decoder, span.stop
        for result, wanted in self._waiting.copy().items():
            if wanted == span:
                self._waiting.pop(result, None)
                result.set_result((passages, dropped))

    def _spans_from(self, entry: int) -> Iterator[tuple[Span, list[Passage], Counter[str]]]:
        dropped: Counter[str] = Counter()
        items, position = self.decode(entry, dropped), entry
        for span in self.spans:
            passages = []
            while position < span.stop and (item := next(items, None)):
                length, passage = item
                position += length
                if passage:
                    passages.append(passage)
            if span.start >= entry:  # an earlier span would be incomplete
                yield span, passages, dropped.copy()
            dropped.clear()
