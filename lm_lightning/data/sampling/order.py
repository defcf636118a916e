"""The order of training windows: a pure function of the data settings and the seed.

Each pass over a source permutes its shards and cuts them into groups. A group is a ring of tokens, cut into windows
from a random offset, and the windows are permuted. A fixed schedule deals the windows of a run among the sources.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from threading import Event

import numpy as np
from numpy.typing import NDArray

from lm_lightning.data.background import map_ahead, start
from lm_lightning.data.sources.collection import FIXED_SEED, Collection, Part
from lm_lightning.data.store.shards import Shard, ShardStore
from lm_lightning.errors import UserError

MAX_GROUP_SHARDS = 128
"""Each open shard takes a file descriptor."""


@dataclass(frozen=True)
class Cursor:
    """Where a group starts. Nothing before it has to be read to go on from here."""

    passes: int = 0
    band: int = 0
    part: int = 0  # within the band
    documents: int = 0  # before the group in this pass, for the caps
    tokens: int = 0


@dataclass(frozen=True)
class Position:
    """How much of a source has been trained on."""

    cursor: Cursor = Cursor()
    used: int = 0  # windows of the cursor's group
    windows: int = 0  # of the whole run


class Group:
    """Shards whose windows are shuffled together. No token is a target twice, and under a window's worth is not one."""

    def __init__(
        self, runs: Sequence[NDArray], seq_len: int, rng: np.random.Generator, cursor: Cursor, following: Cursor
    ) -> None:
        self.runs = [run for run in runs if len(run)]
        self.seq_len, self.cursor, self.following = seq_len, cursor, following
        edges = np.cumsum([0, *map(len, self.runs)])
        self.tokens = int(edges[-1])
        size = max(self.tokens, 1)
        starts = (rng.integers(size) + seq_len * rng.permutation(self.tokens // seq_len)) % size
        in_run = np.searchsorted(edges, starts, side="right") - 1
        self._starts = np.stack([in_run, starts - edges[in_run]], axis=1)  # (windows, 2): a run, and an offset in it

    def __len__(self) -> int:
        return len(self._starts)

    def windows(self, first: int, count: int) -> list[NDArray]:
        """Rows of `seq_len + 1` tokens."""
        runs, size, rows = self.runs, self.seq_len + 1, []
        for run, offset in self._starts[first : first + count].tolist():
            row = runs[run][offset : offset + size]
            while len(row) < size:
                run = (run + 1) % len(runs)
                row = np.concatenate([row, runs[run][: size - len(row)]])
            rows.append(row)
        return rows


@dataclass(frozen=True)
class Order:
    """The endless sequence of one source's groups."""

    collection: Collection
    store: ShardStore
    seed: tuple[int, int]  # the run's, and the source's number
    seq_len: int
    shuffle_documents: int
    max_documents: int | None
    max_tokens: int | None
    threads: int

    @property
    def capped(self) -> bool:
        return bool(self.max_documents or self.max_tokens)

    def parts(self, cursor: Cursor) -> Iterator[tuple[Cursor, Part]]:
        """The rest of a pass. Under a cap all passes and seeds share one order, and so keep the same text."""
        seed = FIXED_SEED if self.capped else (*self.seed, cursor.passes)
        for band, index, part in self.collection.shuffled(seed, cursor.band, cursor.part):
            yield replace(cursor, band=band, part=index + 1), part

    def shards(self, cursor: Cursor) -> Iterator[tuple[Shard, NDArray, Cursor]]:
        """The rest of a pass: each shard, its tokens within the caps, and the cursor after it."""

        def build(item: tuple[Cursor, Part]) -> tuple[Cursor, Part, Shard | None]:
            return *item, self.store.get(item[1], wait=False)  # while another rank builds this one, start the next

        documents, tokens = cursor.documents, cursor.tokens
        for after, part, built in map_ahead(build, self.parts(cursor), self.threads):
            shard = built or self.store.get(part)
            run = shard.tokens
            if self.max_documents and documents + len(shard.ends) >= self.max_documents:
                run = run[: shard.ends[self.max_documents - documents - 1]]
            if self.max_tokens:
                run = run[: self.max_tokens - tokens]
            documents, tokens = documents + len(shard.ends), tokens + len(run)
            if documents >= (self.max_documents or math.inf) or tokens >= (self.max_tokens or math.inf):
                yield shard, run, Cursor(cursor.passes + 1)
                return
            yield shard, run, replace(after, documents=documents, tokens=tokens)

    def group(self, cursor: Cursor, on_shard: Callable[[NDArray], object] = len) -> Group:
        runs, width, following = [], 0, Cursor(cursor.passes + 1)
        for shard, run, after in self.shards(cursor):
            runs.append(run)
            on_shard(run)
            width += shard.counts.width
            enough = width >= self.shuffle_documents or len(runs) >= MAX_GROUP_SHARDS
            if enough and after.tokens - cursor.tokens > self.seq_len:
                following = after
                break
        rng = np.random.default_rng([*self.seed, cursor.passes, cursor.band, cursor.part, 1])
        group = Group(runs, self.seq_len, rng, cursor, following)
        if cursor.tokens == 0:
            self._require_window(group.tokens)
        return group

    def check_length(self) -> None:
        """Refuse a source that cannot fill a window, after tokenising as little of it as it takes."""
        tokens = 0
        for _, run, _ in replace(self, threads=1).shards(Cursor()):
            if (tokens := tokens + len(run)) > self.seq_len:
                break
        self._require_window(tokens)

    def build(self, windows: float = math.inf, on_shard: Callable[[NDArray], object] = len) -> int:
        """Build groups until they hold so many windows or the first pass ends, and say how many they hold."""
        cursor, built = Cursor(), 0
        while cursor.passes == 0 and built < windows:
            group = self.group(cursor, on_shard)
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
    """Walks through one source's windows while its next group is built in the background."""

    def __init__(self, order: Order, position: Position, stop: Event) -> None:
        self.order, self.position, self._stop = order, position, stop
        self._group: Group | None = None
        self._next = self._start(position.cursor)

    def advance(self, count: int, *, read: bool) -> list[NDArray]:
        """Move past `count` windows, and give their tokens if they are this rank's to read."""
        rows: list[NDArray] = []
        while count:
            group, used = self._current(), self.position.used
            step = min(count, len(group) - used)
            if read:
                rows += group.windows(used, step)
            count -= step
            if used + step < len(group):
                self.position = Position(group.cursor, used + step, self.position.windows + step)
            else:
                self.position, self._group = Position(group.following, 0, self.position.windows + step), None
        return rows

    def _current(self) -> Group:
        if self._group is None:
            if self._next.done() and self._next.exception():  # an outage from long ago may be over
                self._next = self._start(self.position.cursor)
            self._group = self._next.result()
            self._next = self._start(self._group.following)
        return self._group

    def _start(self, cursor: Cursor) -> Future[Group]:
        return start(self.order.group, cursor, stop=self._stop)


def schedule(weights: NDArray[np.float64], taken: Sequence[int], count: int) -> NDArray[np.int64]:
    """The sources of the next `count` windows, when each source has given `taken` so far.

    A source's window k falls due at time (k + 1/2) / weight, and windows go in order of time.
    """
    if len(weights) == 1:
        return np.zeros(count, np.int64)
    due = (np.asarray(taken)[:, None] + np.arange(count) + 0.5) / weights[:, None]  # (sources, count)
    return np.argsort(due, axis=None, kind="stable")[:count] // count
