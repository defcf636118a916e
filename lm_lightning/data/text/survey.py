"""What a source of running text holds: its counts, its fingerprints, and what is lopsided about it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from lm_lightning.data import fingerprints
from lm_lightning.data.background import progress
from lm_lightning.data.cache import digest
from lm_lightning.data.facts import LOPSIDED, size_in_words
from lm_lightning.data.fingerprints import TrainedText
from lm_lightning.data.sources.collection import Collection, Part
from lm_lightning.data.text.held_out import HELD_OUT, Exclusions, HeldOut
from lm_lightning.data.text.order import Order
from lm_lightning.data.text.shards import Shard, in_batches
from lm_lightning.data.windows import Cursor

READ_BYTES = 2**28
COUNTED_BYTES = 2**24
"""The header counts the tokens of a source up to this size, since the first step needs them anyway."""
SAMPLED_SHARDS = 2  # of a stream
SAMPLES, SAMPLE_TOKENS = 3, 200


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


@dataclass
class Survey:
    """Counts one source. `sample` is None for a stream, which is not read ahead."""

    collection: Collection
    validation: HeldOut
    test: HeldOut
    sample: TrainingSample | None

    def facts(self, order: Order, *, in_full: bool) -> dict[str, Any]:
        collection = self.collection
        facts: dict[str, Any] = {
            "path": collection.where,
            "revision": collection.version,
            "sampled": collection.streamed,
            "files": {split: len(files) for split, files in collection.files.items()},
            "column": collection.columns(),
            "training_bytes": None if collection.streamed else self._training_bytes(),
            "pass_tokens": None,
            "passed_over": [{"path": path, "reason": reason} for path, reason in collection.passed_over],
        }
        for split, held_out in (("validation", self.validation), ("test", self.test)):
            facts[split] = {"text": held_out.how, "documents": held_out.count, "bytes": held_out.bytes}
        if in_full:
            return facts | self._count(order, facts["validation"])

        if not collection.streamed and facts["training_bytes"] <= COUNTED_BYTES:
            facts["pass_tokens"] = sum(len(ids) for _, ids, _ in order.shards(Cursor()))
        kept, dropped = self._rows()
        is_complete = self.sample and self.sample.complete
        return facts | {"dropped": dict(dropped), "sampled_rows": None if is_complete else kept + _whole_rows(dropped)}

    def warnings(self) -> Iterator[str]:
        where = self.collection.where
        yield from self.collection.notices()
        kept, dropped = self._rows()
        rows = _whole_rows(dropped)
        if rows > LOPSIDED * (kept + rows):
            yield (
                f"{rows / (kept + rows):.0%} of the rows of {where} are left out ({dropped.most_common(1)[0][0]}). "
                "Check the column and the filters with `inspect`."
            )
        if self.sample is None:
            return
        trained = self.sample.bytes if self.sample.complete else self._training_bytes()
        held = self.validation.bytes + self.test.bytes
        if held > LOPSIDED * (trained + held):
            yield (
                f"{held / (trained + held):.0%} of {where} is held out, and only {size_in_words(trained)} is trained "
                "on. Check which files are validation or test text with `inspect`."
            )
        passed = [Path(path) for path, _ in self.collection.passed_over]
        passed_bytes = sum(path.stat().st_size for path in passed if path.is_file())
        if passed_bytes > trained:
            yield (
                f"The files of {where} that are passed over ({size_in_words(passed_bytes)}) are larger than the text "
                f"that is trained on ({size_in_words(trained)}). `inspect` names them and says why."
            )

    def _training_bytes(self) -> int:
        return sum(part.size for part in self.collection.all_parts())

    def _rows(self) -> tuple[int, Counter[str]]:
        """The documents kept and the rows left out. For a stream, among those read to choose its validation text."""
        if self.sample is None:
            return self.validation.read, Counter(self.validation.dropped)
        return self.sample.documents, self._without_validation(Counter(self.sample.dropped))

    def _without_validation(self, dropped: Counter[str]) -> Counter[str]:
        """Training skips the held-out documents and their copies. Only the copies count as left out."""
        if self.validation.carved and not self.validation.cuts:
            return dropped - Counter({HELD_OUT: self.validation.count})
        return dropped

    def _count(self, order: Order, validation: dict[str, Any]) -> dict[str, Any]:
        """Tokenise and count all of a local source, with its validation text, or the start of a stream."""
        tokenizer = order.store.tokenizer
        totals: Counter[str] = Counter()
        dropped: Counter[str] = Counter()
        samples: list[str] = []
        length = 0
        for shard, ids, _ in _counted_shards(order):
            totals.update(_counts(order, shard, ids))
            dropped += shard.counts.dropped
            length += len(ids)
            starts = [start for start in [0, *shard.ends[:SAMPLES].tolist()] if start < len(ids)]
            for start, end in zip(starts[: SAMPLES - len(samples)], [*starts[1:], len(ids)], strict=False):
                samples.append(tokenizer.decode(ids[start : min(end, start + SAMPLE_TOKENS)]))

        tokens = 0
        for batch in in_batches(self.validation.passages()):
            tokens += sum(map(len, tokenizer.encode_batch([passage.text for passage in batch])))
        facts = {"validation": validation | {"tokens": tokens}, "samples": samples}
        if self.collection.streamed:
            rows = totals["documents"] + _whole_rows(dropped)
            return facts | dict(totals) | {"dropped": dict(dropped), "sampled_rows": rows}

        documents = 0 if self.validation.cuts else self.validation.count  # a text that was cut in two counts once
        totals.update(documents=documents, bytes=self.validation.bytes, tokens=tokens)
        dropped = self._without_validation(dropped)
        if not self.validation.carved:
            dropped.update(self.validation.dropped)
        return facts | dict(totals) | {"dropped": dict(dropped), "sampled_rows": None, "pass_tokens": length}


def _whole_rows(dropped: Counter[str]) -> int:
    return sum(count for reason, count in dropped.items() if not reason.startswith("part of "))


def _counted_shards(order: Order) -> Iterable[tuple[Shard, NDArray, Cursor]]:
    """The shards to count, each with those of its tokens that are trained on."""
    if order.collection.streamed:
        return islice(replace(order, threads=1).shards(Cursor()), SAMPLED_SHARDS)
    total = None if order.capped else len(list(order.collection.all_parts()))
    return tqdm(order.on_all_cores().shards(Cursor()), "Counting", total, leave=False, unit="shard", delay=1)


def _counts(order: Order, shard: Shard, ids: NDArray) -> dict[str, int]:
    if len(ids) == len(shard.tokens):
        return {"documents": shard.counts.documents, "bytes": shard.counts.bytes, "tokens": shard.counts.tokens}
    text = ids[~np.isin(ids, [*order.store.before, *order.store.after])]  # `max_tokens` or `max_documents` cut it
    documents = int(np.searchsorted(shard.ends, len(ids))) + 1
    return {"documents": documents, "bytes": int(order.store.tokenizer.byte_lengths[text].sum()), "tokens": len(text)}
