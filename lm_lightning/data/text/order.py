"""The order of training windows: a pure function of the data settings and the seed.

Each pass over a source shuffles its shards and divides them into groups. A group's tokens are joined into a ring, cut
into windows from a random offset, and the windows are shuffled. `mixture.py` assigns each window to a source.
"""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from threading import Event, Semaphore

import numpy as np
from numpy.typing import NDArray

from lm_lightning.batch import IGNORE
from lm_lightning.data.background import check_cancelled, map_ahead, progress, start, wait
from lm_lightning.data.facts import counted
from lm_lightning.data.sources.collection import FIXED_SEED, Collection, Part
from lm_lightning.data.text.mixture import Mixture
from lm_lightning.data.text.shards import Markers, Shard, ShardStore
from lm_lightning.data.windows import Arrays, Cursor, Position, Positions, Windows
from lm_lightning.errors import UserError

log = logging.getLogger(__name__)

MAX_GROUP_SHARDS = 128
MAX_SHARDS_AHEAD = 64
"""Both limits exist because each open shard takes a file descriptor."""

PREFETCH_AFTER = 1 / 32
"""The share of a group that is used before the next one is built, so that a short run downloads only one group."""


class Group:
    """Shards whose windows are shuffled together.

    Each token is a target at most once. Fewer than `seq_len` tokens of the group are skipped.
    """

    def __init__(
        self, arrays: Sequence[NDArray], seq_len: int, rng: np.random.Generator, cursor: Cursor, following: Cursor
    ) -> None:
        self.arrays = [array for array in arrays if len(array)]  # one array of tokens per shard
        self.seq_len, self.cursor, self.following = seq_len, cursor, following
        edges = np.cumsum([0, *map(len, self.arrays)])
        self.tokens = int(edges[-1])
        size = max(self.tokens, 1)
        starts = (rng.integers(size) + seq_len * rng.permutation(self.tokens // seq_len)) % size
        in_shard = np.searchsorted(edges, starts, side="right") - 1
        self._starts = np.stack([in_shard, starts - edges[in_shard]], axis=1)  # (windows, 2): shard, offset

    def __len__(self) -> int:
        return len(self._starts)

    def windows(self, first: int, count: int) -> list[NDArray]:
        """Return `count` rows of `seq_len + 1` tokens. A row that reaches the end of a shard continues in the next."""
        arrays, size, rows = self.arrays, self.seq_len + 1, []
        for index, offset in self._starts[first : first + count].tolist():
            row = arrays[index][offset : offset + size]
            while len(row) < size:
                index = (index + 1) % len(arrays)
                row = np.concatenate([row, arrays[index][: size - len(row)]])
            rows.append(row)
        return rows


@dataclass(frozen=True)
class Order:
    """The endless sequence of one source's groups. The last three fields affect only speed."""

    collection: Collection
    store: ShardStore
    seed: tuple[int, int]  # the run's seed, and the source's own
    seq_len: int
    shuffle_documents: int
    max_documents: int | None
    max_tokens: int | None
    threads: int  # shards that this process builds at once
    ranks: int = 1  # processes that share the building
    check: bool = True  # whether to verify each shard's checksum

    @property
    def capped(self) -> bool:
        return bool(self.max_documents or self.max_tokens)

    def on_all_cores(self) -> "Order":
        """Build several shards at once, so that the tokenizer has work while other text is being read or fetched."""
        return replace(self, threads=max(self.threads, min(os.cpu_count() or 1, 16)))

    def parts(self, cursor: Cursor) -> Iterator[tuple[Cursor, Part]]:
        """Yield the remaining parts of a pass, each with the cursor after it.

        With `max_documents` or `max_tokens`, all passes and seeds use one order, so that they keep the same text.
        """
        seed = FIXED_SEED if self.capped else (*self.seed, cursor.passes)
        for band, index, part in self.collection.shuffled(seed, cursor.band, cursor.part):
            yield replace(cursor, band=band, part=index + 1), part

    def shards(self, cursor: Cursor) -> Iterator[tuple[Shard, NDArray, Cursor]]:
        """Yield the remaining shards of a pass, each with its tokens within the caps and the cursor after it.

        Every rank looks at the same upcoming parts, and builds those that no other rank has started.
        """
        builders = Semaphore(self.threads)
        ahead = max(self.threads, min(self.threads * self.ranks, MAX_SHARDS_AHEAD))

        def build(item: tuple[Cursor, Part]) -> tuple[Cursor, Part, Shard | None]:
            after, part = item
            with builders:
                check_cancelled()
                return after, part, self.store.get(part, check=self.check, wait=False)

        documents, tokens = cursor.documents, cursor.tokens
        for after, part, built in map_ahead(build, self.parts(cursor), ahead):
            shard = built or self.store.get(part, check=self.check)
            assert shard
            ids = shard.tokens
            if self.max_documents and documents + len(shard.ends) >= self.max_documents:
                ids = ids[: shard.ends[self.max_documents - documents - 1]]
            if self.max_tokens:
                ids = ids[: self.max_tokens - tokens]
            documents, tokens = documents + len(shard.ends), tokens + len(ids)
            if documents >= (self.max_documents or math.inf) or tokens >= (self.max_tokens or math.inf):
                yield shard, ids, Cursor(cursor.passes + 1)
                return
            yield shard, ids, replace(after, documents=documents, tokens=tokens)

    def group(self, cursor: Cursor, on_shard: Callable[[NDArray], object] = len) -> Group:
        """Build the group that starts at the cursor. `on_shard` is called with the tokens of each shard."""
        arrays, width, following = [], 0, Cursor(cursor.passes + 1)
        for shard, ids, after in self.shards(cursor):
            arrays.append(ids)
            on_shard(ids)
            width += shard.counts.width
            enough = width >= self.shuffle_documents or len(arrays) >= MAX_GROUP_SHARDS
            if enough and after.tokens - cursor.tokens > self.seq_len:
                following = after
                break
        rng = np.random.default_rng([*self.seed, cursor.passes, cursor.band, cursor.part, 1])
        group = Group(arrays, self.seq_len, rng, cursor, following)
        if cursor.tokens == 0:
            self._require_window(group.tokens)
        return group

    def check_length(self) -> None:
        """Refuse a source that cannot fill one window. Tokenises as little of it as possible."""
        tokens = 0
        with progress(f"Reading {self.collection.where}"):
            for _, ids, _ in replace(self, threads=1, ranks=1).shards(Cursor()):
                tokens += len(ids)
                if tokens > self.seq_len:
                    break
        self._require_window(tokens)

    def build(self, windows: float = math.inf, on_shard: Callable[[NDArray], object] = len, check: bool = True) -> int:
        """Build groups until they hold `windows` windows or the first pass ends. Return how many they hold."""
        order, cursor, built = replace(self, check=check), Cursor(), 0
        while cursor.passes == 0 and built < windows:
            group = order.group(cursor, on_shard)
            cursor, built = group.following, built + len(group)
        return built

    def _require_window(self, tokens: int) -> None:
        if tokens <= self.seq_len:
            remedy = "give it more text or lower --data.seq_len" if tokens else "check its text, and the filters on it"
            raise UserError(
                f"{self.collection.where} has {tokens:,} tokens to train on, and one window needs "
                f"{self.seq_len + 1:,}: {remedy}"
            )


class Reader:
    """Walks through one source's windows, while background threads build its next group. `stop` cancels them."""

    def __init__(self, order: Order, position: Position, stop: Event, ranks: int = 1) -> None:
        self.order, self.position, self._stop = replace(order, ranks=ranks), position, stop
        self._group: Group | None = None
        self._next: Future[Group] | None = self._start(position.cursor)

    def advance(self, count: int, *, read: bool) -> list[NDArray]:
        """Move past `count` windows. Return their tokens if `read` is set; another rank's windows are only skipped."""
        rows: list[NDArray] = []
        while count:
            group = self._current()
            used = min(self.position.used, len(group))  # an upgrade may have made the group smaller
            step = min(count, len(group) - used)
            if read:
                rows += group.windows(used, step)
            count -= step
            if self._next is None and used + step >= PREFETCH_AFTER * len(group):
                self._next = self._start(group.following)
            if used + step < len(group):
                self.position = Position(group.cursor, used + step, self.position.windows + step)
            else:
                self.position = Position(group.following, 0, self.position.windows + step)
                self._group = None
        return rows

    def _current(self) -> Group:
        if self._group is None:
            if self._next is None or (self._next.done() and self._next.exception()):  # the outage may be over
                self._next = self._start(self.position.cursor)
            with progress(f"Waiting for {self.order.collection.where}"):
                self._group = wait(self._next)
            self._next = None
        return self._group

    def _start(self, cursor: Cursor) -> Future[Group]:
        return start(self.order.group, cursor, stop=self._stop)


@dataclass(frozen=True)
class TokenWindows(Windows):
    """Windows cut from each source's tokens, and mixed by the sources' shares."""

    orders: Sequence[Order]
    mixture: Mixture
    names: Sequence[str]
    markers: Markers
    is_finite: bool

    def batches(self, start: Positions, total: int, rows: slice, stop: Event) -> Iterator[tuple[Arrays, Positions]]:
        ranks = total // (rows.stop - rows.start)
        readers = [Reader(order, position, stop, ranks) for order, position in zip(self.orders, start, strict=True)]
        before = start
        while True:
            sources = self.mixture.sources(sum(position.windows for position in before), total)
            _advance(readers, sources[: rows.start], read=False)
            read = _advance(readers, sources[rows], read=True)
            _advance(readers, sources[rows.stop :], read=False)
            tokens = np.empty((len(read), len(read[0])), np.int64)  # (batch, seq_len + 1)
            tokens[sources[rows].argsort(kind="stable")] = read  # the rows were read source by source
            after = tuple(reader.position for reader in readers)
            if rows.start == 0:
                self._log_repeats(before, after)
            yield self._fields(tokens) | {"source": sources[rows]}, after
            before = after

    def count(self) -> int | None:
        """The windows until every source has been read once, or has weight 0 for good."""
        if not self.is_finite:
            return None
        sizes = [order.build(check=False) for order in self.orders]
        return max(self.mixture.windows_to_read(source, size) for source, size in enumerate(sizes))

    def next_pass(self, position: Position) -> Position:
        return Position(Cursor(position.cursor.passes + 1), 0, position.windows)

    def check(self, start: Positions) -> None:
        for order, position in zip(self.orders, start, strict=True):
            if position.windows == 0:
                order.check_length()

    def _fields(self, tokens: NDArray[np.int64]) -> Arrays:
        markers = self.markers
        if markers.bos is not None:
            tokens[:, 0] = markers.bos  # the first token is only context, so no target is lost
        if markers.document_bos is not None:
            doubled = tokens[:, 1] == markers.bos  # a document starts here: move the spare BOS to the end
            tokens[doubled] = np.roll(tokens[doubled], -1, axis=1)
        inputs, targets = tokens[:, :-1].copy(), tokens[:, 1:].copy()
        is_text = np.ones(targets.shape, bool)
        if markers.inserted_separator is not None:
            is_text &= targets != markers.separator
        if markers.document_bos is not None:
            is_text &= targets != markers.bos
            targets[targets == markers.bos] = IGNORE
        sizes = self.orders[0].store.tokenizer.byte_lengths.take(targets, mode="clip") * is_text
        return {"inputs": inputs, "targets": targets, "bytes": sizes, "is_text": is_text}

    def _log_repeats(self, before: Positions, after: Positions) -> None:
        """Report a stream or a mixed source that starts again, after 1, 2, 4, 8... passes."""
        for name, order, old, new in zip(self.names, self.orders, before, after, strict=True):
            passes = new.cursor.passes
            unexpected = len(self.orders) > 1 or order.collection.streamed
            if unexpected and passes.bit_length() > old.cursor.passes.bit_length():
                log.info(f"{name} repeats: it has been read {counted(passes, 'time')}")


def _advance(readers: Sequence[Reader], sources: NDArray[np.int64], *, read: bool) -> list[NDArray]:
    """Move each source's reader past its windows among `sources`."""
    counts = np.bincount(sources).tolist()
    return [row for reader, count in zip(readers, counts, strict=False) for row in reader.advance(count, read=read)]
