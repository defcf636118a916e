"""Finds scored text inside training text, wherever it starts and whatever its line ends are.

A fingerprint is a hash of 64 bytes of text, with whitespace removed. One is taken wherever the hash of the next 8 bytes
is small, at about one offset in 16. So two copies of a text have the same fingerprints. A short document has just one.
"""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_lightning.data.background import progress
from lm_lightning.data.readers import Passage
from lm_lightning.data.scoring.held_out import Exclusions, HeldOut, Split
from lm_lightning.data.sources.collection import Collection, Part
from lm_lightning.data.store.cache import digest
from lm_lightning.data.store.shards import in_batches

READ_BYTES = 2**26
"""The most text that is read from one source, on either side of a comparison."""
RECORDED = 8192
"""A checkpoint records this many fingerprints, and as many file digests, for each source."""
NOTABLE_SHARE = 0.05
"""Unrelated texts share a little, such as licences and quotations. More than this gets a warning."""
WIDTH = 64
MIX = np.uint64(0x9E3779B97F4A7C15)

Fingerprints = NDArray[np.uint64]


@dataclass
class TrainingSample:
    """What was found in the first `READ_BYTES` of a source's training text."""

    complete: bool  # whether that was all of it
    documents: int
    bytes: int
    dropped: dict[str, int]
    overlap: dict[str, list[float]]  # by split, the share of each source's scored text that was found
    fingerprints: str  # the smallest ones, in base64
    files: list[str]

    @property
    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps, so that `recorded_share` works without the text."""
        return {"complete": self.complete, "fingerprints": self.fingerprints, "files": self.files}


def sample_training_text(
    collection: Collection, exclusions: Exclusions, scored: Mapping[Split, Sequence[HeldOut]]
) -> TrainingSample:
    def read() -> dict[str, Any]:
        parts = _file_edges_first(list(collection.all_parts()))
        dropped: Counter[str] = Counter()
        passages = chain.from_iterable(exclusions.training_text(collection, part, dropped) for part in parts)
        found, documents, size = [np.zeros(0, np.uint64)], 0, 0
        for batch in _first_batches(passages):
            found.append(fingerprints(batch))
            documents += sum(passage.first for passage in batch)
            size += sum(len(passage.text.encode()) for passage in batch)
        known = np.unique(np.concatenate(found))
        overlap = {str(split): [_share(each, known, 2**64 - 1) for each in texts] for split, texts in scored.items()}
        smallest = base64.b64encode(known[:RECORDED].astype("<u8").tobytes()).decode()
        files = sorted({file_key(span.version) for part in parts for span in part.spans})[:RECORDED]
        return asdict(TrainingSample(size < READ_BYTES, documents, size, dict(dropped), overlap, smallest, files))

    key = digest(collection.key, exclusions.key, [[each.digest for each in texts] for texts in scored.values()])
    with progress(f"Comparing the training text of {collection.where} with the held-out text"):
        return TrainingSample(**collection.cache.remember("training-sample", key, read))


def recorded_share(held_out: HeldOut, record: dict[str, Any]) -> float:
    """Estimate the share of a scored text that was in the training text of a `TrainingSample.record`."""
    known = np.frombuffer(base64.b64decode(record["fingerprints"]), "<u8")
    # The record holds only the smallest fingerprints. Compare the scored text's in the same range, a fair sample.
    return _share(held_out, known, int(known[-1]) if len(known) >= RECORDED else 2**64 - 1)


def file_key(version: str) -> str:
    return digest(version)[:12]


def fingerprints(passages: Sequence[Passage]) -> Fingerprints:
    texts = [passage.text.encode().translate(None, b" \t\r\n") for passage in passages]
    short = [hashlib.blake2b(text, digest_size=8).digest() for text in texts if len(text) < 2 * WIDTH]
    long = [text for text in texts if len(text) >= 2 * WIDTH]
    data, ends = b"".join(long) + bytes(8), np.cumsum([len(text) for text in long], dtype=np.int64)
    words = np.ndarray(len(data) - 8, "<u8", data, strides=1)  # the 8 bytes from each offset
    starts = np.flatnonzero(words * MIX < np.uint64(2**60))
    starts = starts[starts + WIDTH <= ends[np.searchsorted(ends, starts, side="right")]]  # within one passage
    hashes = np.zeros(len(starts), np.uint64)
    for offset in range(0, WIDTH, 8):
        hashes = (hashes ^ (hashes >> np.uint64(32)) ^ words[starts + offset]) * MIX
    return np.concatenate([hashes, np.frombuffer(b"".join(short), "<u8")])


def _share(held_out: HeldOut, known: Fingerprints, largest: int) -> float:
    """The share of a text's fingerprints, among those up to `largest`, that are in the sorted array `known`."""
    found = total = 0
    for batch in _first_batches(held_out.passages()):
        hashes = np.sort(fingerprints(batch))
        hashes = hashes[hashes <= np.uint64(largest)]
        found += int((known.searchsorted(hashes, side="right") - known.searchsorted(hashes)).sum())
        total += len(hashes)
    return found / max(total, 1)


def _first_batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    size = 0
    for batch in in_batches(passages):
        yield batch
        size += sum(len(passage.text.encode()) for passage in batch)
        if size >= READ_BYTES:
            return


def _file_edges_first(parts: list[Part]) -> list[Part]:
    """Put the parts that start or end a file first, since that is where people cut validation text from."""
    ends: dict[str, int] = {}
    for span in (span for part in parts for span in part.spans):
        ends[span.file] = max(span.stop, ends.get(span.file, 0))
    return sorted(parts, key=lambda part: all(span.start > 0 and span.stop < ends[span.file] for span in part.spans))
