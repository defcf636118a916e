"""Shards: the tokens of one part of a source, built once, kept in the cache and memory-mapped.

A shard's file holds the tokens (uint16 or uint32), the end offset of each document (int64), a JSON footer, and the
footer's length. The footer has a CRC-32 of everything before it.
"""

import json
import logging
import mmap
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from lm_lightning.data.background import check_cancelled, work_done
from lm_lightning.data.cache import STREAMED, VERSION, digest, keep_while_open
from lm_lightning.data.readers import Passage
from lm_lightning.data.sources.collection import Collection, Part
from lm_lightning.data.text.held_out import Exclusions
from lm_lightning.errors import UserError, require
from lm_lightning.tokenization import Tokenizer

log = logging.getLogger(__name__)

BATCH_CHARS = 2**21
DOCUMENT_BYTES = 4096
"""Long texts count toward `shuffle_documents` as documents of this size, which is that of a typical web page."""


@dataclass(frozen=True)
class Markers:
    """The tokens in a window that stand for no text."""

    separator: int
    insert: str  # where a document gets the separator: before, after or none
    bos: int | None = None  # starts every window, for a model that needs it

    @classmethod
    def of(cls, tokenizer: Tokenizer, separator_id: int | None, insert: str, *, use_bos: bool) -> Self:
        separator = tokenizer.eos_id if separator_id is None else separator_id
        if separator is None:
            raise UserError(f"{tokenizer.name} has no end-of-text token: give a separator as --data.separator_id")
        require(
            0 <= separator < tokenizer.vocab_size,
            f"--data.separator_id {separator} is not an id of {tokenizer.name}: use 0 to {tokenizer.vocab_size - 1}",
        )
        return cls(separator, insert, tokenizer.bos_id if use_bos else None)

    @property
    def inserted_separator(self) -> int | None:
        return None if self.insert == "none" else self.separator

    @property
    def document_bos(self) -> int | None:
        """The BOS that starts each document and is never a target. None if the separator is that same token."""
        return None if self.bos == self.inserted_separator else self.bos


@dataclass
class Counts:
    documents: int = 0
    bytes: int = 0
    tokens: int = 0  # without separators
    width: int = 0  # how many documents the shard counts as toward `shuffle_documents`
    dropped: Counter[str] = field(default_factory=Counter)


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
        self.checksum: int = footer["crc32"]
        if footer["version"] != VERSION or self.tokens.nbytes + self.ends.nbytes != body:
            raise ValueError(f"{path} does not match its footer")

    def is_intact(self) -> bool:
        """Read the whole shard and compare it with its checksum."""
        return zlib.crc32(self.ends.data, zlib.crc32(self.tokens.data)) == self.checksum


class ShardStore:
    """Returns the shard of any training part of a collection. A missing or damaged shard is built first."""

    def __init__(self, collection: Collection, exclusions: Exclusions, tokenizer: Tokenizer, markers: Markers) -> None:
        self.collection, self.exclusions, self.tokenizer = collection, exclusions, tokenizer
        self.cache = collection.cache
        self.kind = STREAMED if collection.streamed else "shards"
        self.dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")
        separator, insert = markers.separator, markers.insert
        opening = [] if markers.document_bos is None else [markers.document_bos]
        self.before = np.array([separator, *opening] if insert == "before" else opening, self.dtype)
        self.after = np.array([separator] if insert == "after" else [], self.dtype)
        self.recipe = digest(collection.settings, exclusions.key, tokenizer.fingerprint, separator, insert, *opening)

    def get(self, part: Part, *, check: bool = True, wait: bool = True) -> Shard | None:
        """Return the part's shard. With `wait=False`, return None if another thread or rank is building it.

        `check=False` skips the checksum, for a caller that needs only the length.
        """
        key = digest(self.recipe, part.key)
        path = self.cache.path(self.kind, key)
        shard = self._open(path, check)
        if shard:
            return shard
        with self.cache.locked(self.kind, key, wait=wait) as held:
            while held:  # repeats if the new shard is evicted at once
                shard = self._open(path, check)
                if shard:
                    break
                if path.exists():
                    log.warning(f"The cached shard {path} is damaged: building it again")
                with self.cache.writing(self.kind, key) as write:
                    self._build(part, write)
        if shard and self.kind == STREAMED:
            self.cache.evict(STREAMED)
        return shard

    def _open(self, path: Path, check: bool) -> Shard | None:
        try:
            shard = Shard(path)
        except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
            return None
        return shard if not check or shard.is_intact() else None

    def _build(self, part: Part, write: Callable[[bytes], object]) -> None:
        """Write the shard one batch of tokens at a time, so that memory does not grow with its size."""
        counts, ends = Counts(), []
        length = checksum = 0
        for batch in in_batches(self.exclusions.training_text(self.collection, part, counts.dropped)):
            arrays = []
            for passage, ids in zip(batch, self.tokenizer.encode_batch([p.text for p in batch]), strict=True):
                if passage.first:
                    arrays.append(self.before)
                    length += len(self.before)
                    counts.documents += 1
                arrays.append(ids)
                length += len(ids)
                if passage.last:
                    arrays.append(self.after)
                    length += len(self.after)
                    ends.append(length)
                counts.bytes += len(passage.text.encode())
                counts.tokens += len(ids)
            tokens = np.concatenate(arrays, dtype=self.dtype, casting="unsafe")
            write(tokens.tobytes())
            checksum = zlib.crc32(tokens.data, checksum)
            work_done["tokens"] += len(tokens)
        # A stream also counts its long records. Otherwise a stream of books would download gigabytes for one group.
        prose_bytes = sum(span.size for span in part.spans if span.prose)
        long_bytes = counts.bytes if self.collection.streamed else prose_bytes
        counts.width = max(counts.documents, long_bytes // DOCUMENT_BYTES)

        offsets = np.array(ends, "<i8").tobytes()
        layout = {"version": VERSION, "dtype": self.dtype.str, "length": length, "ends": len(ends)}
        footer = json.dumps(layout | {"counts": vars(counts), "crc32": zlib.crc32(offsets, checksum)}).encode()
        write(offsets + footer + len(footer).to_bytes(8, "little"))


def in_batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    """Batch the text for the tokenizer: enough to keep all cores busy, and little enough to keep memory flat."""
    batch, chars = [], 0
    for passage in passages:
        batch.append(passage)
        chars += len(passage.text) + 64
        if chars >= BATCH_CHARS:
            check_cancelled()
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch
