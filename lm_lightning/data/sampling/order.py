"""The order of training windows: a pure function of the data settings and the seed.

Each pass over a source shuffles its shards and divides them into groups. A group's tokens are joined into a ring, cut
into windows from a random offset, and the windows are shuffled. A fixed schedule assigns each window to a source.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from threading import Event, Semaphore

import numpy as np
from numpy.typing import NDArray

from lm_lightning.data.background import check_cancelled, map_ahead, progress, start, wait
from lm_lightning.data.sampling.shard_store import ShardStore
from lm_lightning.data.sources.collection import FIXED_SEED, Collection, Part
from lm_lightning.data.store.shards import Shard
from lm_lightning.errors import UserError

MAX_GROUP_SHARDS = 128
MAX_SHARDS_AHEAD = 64
"""Both limits exist because each open shard takes a file descriptor."""

PREFETCH_AFTER = 1 / 32
"""The share of a group that is used before the next one is built, so that a short run downloads only one group."""


@dataclass(frozen=True)
class Cursor:
    """Where a group starts. A run can resume from here without reading anything earlier."""

    passes: int = 0
    band: int = 0  # a set of files whose parts are shuffled together
    part: int = 0  # within the band
    documents: int = 0  # before the group in this pass, for `max_documents`
    tokens: int = 0  # likewise, for `max_tokens`


@dataclass(frozen=True)
class Position:
    """How much of a source has been trained on."""

    cursor: Cursor = Cursor()
    used: int = 0  # windows used from the cursor's group
    windows: int = 0  # windows used in the whole run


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
    seed: tuple[int, int]  # the run's seed, and the source's index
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
                if (tokens := tokens + len(ids)) > self.seq_len:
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
            group, used = self._current(), self.position.used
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


def schedule(weights: NDArray[np.float64], taken: Sequence[int], count: int) -> NDArray[np.int64]:
    """Return the source of each of the next `count` windows, given how many each source has supplied (`taken`).

    Window k of a source is due at time (k + 1/2) / weight, and windows are taken in order of that time.
    """
    if len(weights) == 1:
        return np.zeros(count, np.int64)
    due = (np.asarray(taken)[:, None] + np.arange(count) + 0.5) / weights[:, None]  # (sources, count)
    return np.argsort(due, axis=None, kind="stable")[:count] // count
