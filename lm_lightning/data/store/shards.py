"""Token shards: the tokens of one part of a source, in one immutable, memory-mapped file.

The file holds the tokens (uint16 or uint32), the end of each document (int64), a JSON footer, and the footer's length.
"""

import json
import logging
import mmap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import overload

import numpy as np

from lm_lightning.data.background import pause
from lm_lightning.data.readers import Passage
from lm_lightning.data.scoring.held_out import Exclusions
from lm_lightning.data.sources.collection import Collection, Part
from lm_lightning.data.store.cache import STREAMED, VERSION, Cache, digest, keep_while_open
from lm_lightning.tokenization import Tokenizer

log = logging.getLogger(__name__)

BATCH_CHARS = 2**21
DOCUMENT_BYTES = 4096
"""Running text counts toward the width of a shuffle as documents of this size, a web page's."""


@dataclass
class Counts:
    documents: int = 0
    bytes: int = 0
    tokens: int = 0  # without separators
    width: int = 0  # documents, for the shuffle
    dropped: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(**{name: value + getattr(other, name) for name, value in vars(self).items()})


class Shard:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            keep_while_open(file)
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        body = len(data) - 8 - int.from_bytes(data[-8:], "little")
        footer = json.loads(data[max(body, 0) : -8])
        self.tokens = np.frombuffer(data, footer["dtype"], footer["length"])
        self.ends = np.frombuffer(data, "<i8", footer["ends"], offset=self.tokens.nbytes)
        self.counts = Counts(**footer["counts"] | {"dropped": Counter(footer["counts"]["dropped"])})
        if footer["version"] != VERSION or self.tokens.nbytes + self.ends.nbytes != body:
            raise ValueError(f"{path} does not match its footer")


def in_batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    """Enough text at a time to keep all cores busy, and little enough to keep memory flat."""
    batch, chars = [], 0
    for passage in passages:
        batch.append(passage)
        if (chars := chars + len(passage.text) + 64) >= BATCH_CHARS:
            pause()
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


class ShardStore:
    """Gives the shard of any training part of a collection, from the cache or by building it."""

    def __init__(
        self,
        collection: Collection,
        exclusions: Exclusions,
        tokenizer: Tokenizer,
        separator: int,
        insert: str,
        bos: int | None = None,
    ) -> None:
        self.collection, self.exclusions, self.tokenizer = collection, exclusions, tokenizer
        self.dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")
        start = [] if bos is None else [bos]
        self.before = np.array([separator] * (insert == "before") + start, self.dtype)
        self.after = np.array([separator] * (insert == "after"), self.dtype)
        self.cache: Cache = collection.cache
        self.kind = STREAMED if collection.streamed else "shards"
        self.recipe = digest(collection.settings, exclusions.key, tokenizer.fingerprint, separator, insert, *start)

    @overload
    def get(self, part: Part) -> Shard: ...
    @overload
    def get(self, part: Part, *, wait: bool) -> Shard | None: ...
    def get(self, part: Part, *, wait: bool = True) -> Shard | None:
        """The part's shard; without `wait`, None if someone else is building it."""
        key = digest(self.recipe, part.key)
        path = self.cache.path(self.kind, key)
        if shard := self._open(path):
            return shard
        with self.cache.locked(self.kind, key, wait=wait) as held:
            while held and not (shard := self._open(path)):  # again if it is evicted before it is opened
                if path.exists():
                    log.warning(f"The cached shard {path} is damaged: building it again")
                with self.cache.writing(self.kind, key) as write:
                    self._build(part, write)
        if shard and self.kind == STREAMED:
            self.cache.evict()
        return shard

    @staticmethod
    def _open(path: Path) -> Shard | None:
        try:
            return Shard(path)
        except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
            return None

    def _build(self, part: Part, write: Callable[[bytes], None]) -> None:
        counts, length, ends = Counts(), 0, []
        for batch in in_batches(self.exclusions.training_text(self.collection, part, counts.dropped)):
            runs, batch_ends = [], []
            for passage, ids in zip(batch, self.tokenizer.encode_batch([p.text for p in batch]), strict=True):
                counts.documents += passage.first
                counts.bytes += len(passage.text.encode())
                counts.tokens += len(ids)
                for run in [self.before] * passage.first + [ids] + [self.after] * passage.last:
                    runs.append(run)
                    length += len(run)
                batch_ends += [length] * passage.last
            write(np.concatenate(runs, dtype=self.dtype, casting="unsafe").tobytes())
            ends.append(np.array(batch_ends, "<i8"))
        counts.width = max(counts.documents, sum(span.size for span in part.spans if span.prose) // DOCUMENT_BYTES)
        write(b"".join(batch.tobytes() for batch in ends))
        sizes = {"length": length, "ends": sum(map(len, ends))}
        footer = json.dumps({"version": VERSION, "dtype": self.dtype.str, **sizes, "counts": vars(counts)}).encode()
        write(footer + len(footer).to_bytes(8, "little"))
