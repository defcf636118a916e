"""One read through a local source's training text, for the header's counts and for its fingerprints."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from lm_lightning.data.background import progress
from lm_lightning.data.scoring import fingerprints
from lm_lightning.data.scoring.held_out import Exclusions, HeldOut
from lm_lightning.data.scoring.trained import TrainedText
from lm_lightning.data.sources.collection import Collection, Part
from lm_lightning.data.store.cache import digest
from lm_lightning.data.store.shards import in_batches

READ_BYTES = 2**28


@dataclass
class TrainingSample:
    """What was found in the first `READ_BYTES` of a source's training text."""

    documents: int = 0
    bytes: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)  # a `TrainedText`

    @property
    def complete(self) -> bool:
        return self.record["complete"]


def sample_training_text(collection: Collection, exclusions: Exclusions, scored: Sequence[HeldOut]) -> TrainingSample:
    """The text that is shared with `scored` gets a second sketch, so that a run's own scores are checked exactly."""

    def read() -> dict[str, Any]:
        sample, everything, shared = TrainingSample(), fingerprints.END, fingerprints.END
        wanted = fingerprints.END  # above every hash, so that `searchsorted` always finds an entry
        for held_out in scored:
            wanted = np.union1d(wanted, fingerprints.of_documents(list(held_out.sample())))
        parts = _file_edges_first(list(collection.all_parts()))
        dropped: Counter[str] = Counter()
        passages = chain.from_iterable(exclusions.training_text(collection, part, dropped) for part in parts)
        for batch in in_batches(passages):
            hashes = np.sort(fingerprints.of_documents([passage.text for passage in batch]))
            everything = fingerprints.sketch(hashes, everything)
            shared = fingerprints.sketch(hashes[wanted[wanted.searchsorted(hashes)] == hashes], shared)
            sample.documents += sum(passage.first for passage in batch)
            sample.bytes += sum(len(passage.text.encode()) for passage in batch)
            if sample.bytes >= READ_BYTES:
                break
        sample.dropped = dict(dropped)
        sample.record = TrainedText([everything, shared], complete=sample.bytes < READ_BYTES).dump()
        return asdict(sample)

    key = digest(collection.key, exclusions.key, [each.digest for each in scored])
    with progress(f"Comparing the training text of {collection.where} with the held-out text"):
        return TrainingSample(**collection.cache.remember("training-text", key, read))


def _file_edges_first(parts: list[Part]) -> list[Part]:
    """Put the parts that start or end a file first, since that is where people cut validation text from."""
    ends: dict[str, int] = {}
    for span in (span for part in parts for span in part.spans):
        ends[span.file] = max(span.stop, ends.get(span.file, 0))
    return sorted(parts, key=lambda part: all(span.start > 0 and span.stop < ends[span.file] for span in part.spans))
