"""From a part of a source to its shard: tokenise the training text once, and keep the result in the cache."""

import logging
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from lm_lightning.data.background import work_done
from lm_lightning.data.scoring.held_out import Exclusions
from lm_lightning.data.sources.collection import Collection, Part
from lm_lightning.data.store.cache import STREAMED, digest
from lm_lightning.data.store.shards import Counts, Shard, in_batches, shard_trailer
from lm_lightning.tokenization import Tokenizer

log = logging.getLogger(__name__)

DOCUMENT_BYTES = 4096
"""Long texts count toward `shuffle_documents` as documents of this size, which is that of a typical web page."""


class ShardStore:
    """Returns the shard of any training part of a collection. A missing or damaged shard is built first."""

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
        self.cache = collection.cache
        self.kind = STREAMED if collection.streamed else "shards"
        self.dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")
        opening = [] if bos is None else [bos]
        self.before = np.array([separator, *opening] if insert == "before" else opening, self.dtype)
        self.after = np.array([separator] if insert == "after" else [], self.dtype)
        self.recipe = digest(collection.settings, exclusions.key, tokenizer.fingerprint, separator, insert, *opening)

    def get(self, part: Part, *, check: bool = True, wait: bool = True) -> Shard | None:
        """Return the part's shard. With `wait=False`, return None if another thread or rank is building it.

        `check=False` skips the checksum, for a caller that needs only the length.
        """
        key = digest(self.recipe, part.key)
        path = self.cache.path(self.kind, key)
        if shard := self._open(path, check):
            return shard
        with self.cache.locked(self.kind, key, wait=wait) as held:
            while held and not (shard := self._open(path, check)):  # repeats if the new shard is evicted at once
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
        return shard if not check or shard.is_intact(self.tokenizer.vocab_size) else None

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
        if self.collection.streamed and self.collection.rules >= 2:
            long_bytes = counts.bytes  # otherwise a stream of books would download gigabytes for its first group
        else:
            long_bytes = sum(span.size for span in part.spans if span.prose)
        counts.width = max(counts.documents, long_bytes // DOCUMENT_BYTES)
        write(shard_trailer(self.dtype, length, checksum, ends, counts))
