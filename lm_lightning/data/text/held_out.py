"""The text that is scored and never trained on. Which text that is depends on neither the seed nor the tokenizer."""

import hashlib
import json
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import cycle, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from lm_lightning.data.background import progress
from lm_lightning.data.cache import digest
from lm_lightning.data.corpus_text import Pins
from lm_lightning.data.readers import Passage
from lm_lightning.data.sources.collection import Collection, Part, Span
from lm_lightning.data.windows import Split
from lm_lightning.errors import require

HELD_OUT = "held out, or a copy of a held-out document"
DEFAULT_BYTES = 2_000_000
FEW_FILES = 20
SAMPLED_PARTS = 64  # so that a filter which keeps nothing is noticed without reading a whole stream
SHARE = 10
"""One byte in this many is held out."""
HASH_BYTES = 12
COMPARED_BYTES, PIECE_CHARS = 2**20, 4096


@dataclass
class HeldOut:
    """One source's text for one split. The text stays in a file of the cache, with one JSON passage on each line."""

    how: str = "none"
    complete: bool = True  # False if `val_bytes` cut a split short
    carved: bool = False  # taken from the training files, and not from a split of its own
    # Where a file's training text ends, by file version: the start of a span, and the characters kept of that span.
    cuts: dict[str, list[int]] = field(default_factory=dict)
    read: int = 0  # documents that were read to choose the text
    dropped: dict[str, int] = field(default_factory=dict)  # rows that were left out while reading them, by reason
    count: int = 0  # documents
    bytes: int = 0
    digest: str = ""  # of the file
    path: Path | None = None

    def passages(self) -> Iterator[Passage]:
        if self.path:
            with self.path.open("rb") as file:
                yield from (Passage(*json.loads(line)) for line in file)

    def sample(self) -> Iterator[str]:
        """The passages to compare with training text: all of them, or evenly spaced pieces of a large text."""
        is_kept = cycle([True] + [False] * (self.bytes // COMPARED_BYTES))
        for passage in self.passages():
            starts = [start for start in range(0, len(passage.text), PIECE_CHARS) if next(is_kept)]
            if starts:
                yield "".join(passage.text[start : start + PIECE_CHARS] for start in starts)

    def documents(self) -> Iterator[str]:
        return ("".join(texts) for texts in self.by_document())

    def by_document(self) -> Iterator[Iterator[str]]:
        """Yield each document as the texts of its passages, because a whole one may not fit in memory."""
        number = 0

        def document_of(passage: Passage) -> int:
            nonlocal number
            number += passage.first
            return number

        for _, passages in groupby(self.passages(), document_of):
            yield (passage.text for passage in passages)


def hold_out(collection: Collection, split: Split, limit: int | None, pins: Pins) -> HeldOut:
    """A source's own validation or test split. Without a validation split, a part of its training text."""
    if not (collection.files[split] or (split == "validation" and collection.files["train"])):
        return HeldOut()
    cache, key = collection.cache, digest(collection.key, split, limit, pins.one_document_in, pins.prefer_large_texts)
    path = cache.path("held-out-text", key)

    def save() -> dict[str, Any]:
        held_out = HeldOut(carved=not collection.files[split])
        if held_out.carved:
            texts = _carve(collection, limit or DEFAULT_BYTES, pins, held_out)
            passages: Iterable[Passage] = [Passage(text, True, True) for text in texts]
        else:
            passages = _read_split(collection, split, limit or math.inf, held_out)
        with cache.writing("held-out-text", key) as write:
            for passage in passages:
                held_out.count += passage.first
                held_out.bytes += len(passage.text.encode())
                write(json.dumps(passage, ensure_ascii=False).encode() + b"\n")
        return asdict(held_out) | {"digest": cache.file_digest(path)}

    with progress(f"Reading the {split} text of {collection.where}"):
        facts = cache.remember("held-out-facts", key, save)
        if not path.exists() or cache.file_digest(path) != facts["digest"]:  # deleted or damaged
            facts = cache.remember("held-out-facts", key, save, refresh=True)
    return HeldOut(**facts | {"path": path})


class Exclusions:
    """Keeps the held-out text of all of a corpus's sources, and exact copies of its documents, out of training."""

    def __init__(self, held_out: Sequence[HeldOut]) -> None:
        self.cuts = {version: cut for each in held_out for version, cut in each.cuts.items()}
        self.lengths: set[int] = set()  # a training document of any other length need not be hashed
        hashes = bytearray()
        for texts in (texts for each in held_out for texts in each.by_document()):
            hasher, length = hashlib.blake2b(digest_size=HASH_BYTES), 0
            for text in texts:
                hasher.update(text.encode())
                length += len(text)
            self.lengths.add(length)
            hashes += hasher.digest()
        self.hashes = np.unique(np.frombuffer(hashes, f"S{HASH_BYTES}"))  # a set would take ten times the memory
        self.key = digest(self.cuts, hashlib.sha256(self.hashes.tobytes()).hexdigest())

    def training_text(self, collection: Collection, part: Part, dropped: Counter[str]) -> Iterator[Passage]:
        for span in part.spans:
            start, chars = self.cuts.get(span.version, (math.inf, 0))
            if span.start > start and not span.sequential:  # see `_tail`
                continue
            passages = collection.passages(span, dropped)
            for passage in _head(passages, int(chars)) if span.start == start else passages:
                if len(passage.text) in self.lengths and self._is_held_out(passage.text):
                    dropped[HELD_OUT] += 1
                else:
                    yield passage

    def _is_held_out(self, text: str) -> bool:
        wanted = _hash(text)
        at = int(self.hashes.searchsorted(wanted))
        return self.hashes[at : at + 1].tobytes() == wanted


def _read_split(collection: Collection, split: Split, limit: float, held_out: HeldOut) -> Iterator[Passage]:
    """The split's documents that fit in `limit` bytes, or the start of a longer one. Fills in `held_out`."""
    dropped: Counter[str] = Counter()
    spans = (span for file in collection.files[split] for span in collection.spans(file))
    for passage in (passage for span in spans for passage in collection.passages(span, dropped)):
        data, opens_split = passage.text.encode(), held_out.read == 0
        held_out.complete = len(data) <= limit
        if not held_out.complete and passage.first and not opens_split:
            break
        text = passage.text if held_out.complete else data[: int(limit)].decode(errors="ignore")
        held_out.read += passage.first or opens_split
        yield Passage(text, passage.first or opens_split, passage.last)
        if not held_out.complete:
            break
        limit -= len(data)
    held_out.how = f"the {split} split" if held_out.complete else f"the start of the {split} split"
    held_out.dropped = dict(dropped)


def _carve(collection: Collection, limit: int, pins: Pins, held_out: HeldOut) -> list[str]:
    """Choose validation text from the training files: whole documents, or the ends of texts. Fills in `held_out`."""
    files = collection.files["train"]
    few_texts = len(files) < FEW_FILES and all(span.prose for file in files for span in collection.spans(file)[:1])
    documents, wanted = ([], limit) if few_texts else _pick_documents(collection, limit, pins, held_out)
    held_out.how = "a fixed set of documents"
    if documents and wanted / 4 <= _size(documents) <= limit:
        return documents

    # Whole books are too large to hold out, and the few small documents beside them do not represent the corpus.
    if pins.prefer_large_texts and not collection.streamed and len(files) > FEW_FILES:
        chosen = sorted(files, key=lambda file: -sum(span.size for span in collection.spans(file) if span.prose))
    else:
        chosen = files[:: math.ceil(len(files) / FEW_FILES)]
    texts = {spans[0].version: spans for spans in map(collection.spans, chosen[:FEW_FILES]) if spans and spans[0].prose}
    require(
        texts or documents,
        f"{collection.where} has fewer than two different documents, so none can be held out: "
        "check the filters on it, or give validation text of its own (--data.validation_path)",
    )
    tails = {version: _tail(collection, spans, max(4, limit // len(texts))) for version, spans in texts.items()}
    ends = [text for text, _ in tails.values() if text]

    def size_error(choice: list[str]) -> float:
        return abs(math.log(_size(choice) / max(wanted, 1))) if _size(choice) else math.inf

    if size_error(documents) < size_error(ends):
        return documents
    held_out.how = "the end of each text" if len(files) <= FEW_FILES else f"the ends of {len(ends)} texts"
    held_out.cuts = {version: cut for version, (text, cut) in tails.items() if text}
    return ends


def _pick_documents(collection: Collection, limit: int, pins: Pins, held_out: HeldOut) -> tuple[list[str], int]:
    """Pick a tenth of a fixed sample by hash. Returns the documents, and the bytes that a tenth should have."""
    sample: dict[bytes, str] = {}
    seen = 0
    dropped: Counter[str] = Counter()
    spans = (span for part in islice(collection.all_parts(), SAMPLED_PARTS) for span in part.spans)
    for passage in (passage for span in spans for passage in collection.passages(span, dropped)):
        if passage.first and passage.last:
            sample[_hash(passage.text)] = passage.text
        held_out.read += passage.first
        seen += len(passage.text.encode())
        if seen >= SHARE * limit and (len(sample) > 1 or not passage.last):
            break
    held_out.dropped = dict(dropped)
    if len(sample) < 2:  # the only document must stay in training
        return [], limit
    most = max(1, len(sample) // pins.one_document_in)
    wanted = room = min(limit, seen // SHARE)
    picked: list[str] = []
    for _, text in sorted(sample.items())[:-1]:  # at least one document stays in training
        size = len(text.encode())
        if size <= room and len(picked) < most:
            picked.append(text)
            room -= size
    return picked or [min(sample.values(), key=lambda text: (len(text), text))], wanted


def _tail(collection: Collection, spans: list[Span], limit: int) -> tuple[str, list[int]]:
    """The last tenth of a file's characters, up to `limit` bytes, and where it starts. Reads only the last spans."""
    if spans[0].sequential:  # reaching this file's end would download all of it, so take the end of its first span
        spans = spans[:1]
    text, lengths = "", []
    for span in reversed(spans):
        ending: deque[str] = deque()
        length = 0
        for passage in collection.passages(span, Counter()):
            length += len(passage.text)
            ending.append(passage.text)
            while sum(map(len, ending)) - len(ending[0]) >= limit:
                ending.popleft()
        text = ("".join(ending) + text)[-limit:]
        lengths.append(length)
        if sum(lengths) >= SHARE * limit:
            break
    last_tenth = text[max(0, len(text) - math.ceil(sum(lengths) / SHARE)) :]
    text = last_tenth.encode()[-limit:].decode(errors="ignore")
    rest = len(text)
    for span, length in zip(reversed(spans), lengths, strict=False):
        if rest < length:
            return text, [span.start, length - rest]
        rest -= length
    return "", []


def _head(passages: Iterable[Passage], chars: int) -> Iterator[Passage]:
    for passage in passages:
        if len(passage.text) >= chars:
            yield Passage(passage.text[:chars], passage.first, True)
            return
        chars -= len(passage.text)
        yield passage


def _size(texts: list[str]) -> int:
    return sum(len(text.encode()) for text in texts)


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=HASH_BYTES).digest()
