"""The text that is scored and never trained on. Its choice depends on neither seed nor tokenizer."""

import hashlib
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from lm_lightning.data.readers import Passage
from lm_lightning.data.sources.collection import Collection, Part, Span
from lm_lightning.data.store.cache import digest
from lm_lightning.errors import require

HELD_OUT = "held out, or a copy of a held-out document"
DEFAULT_BYTES = 2_000_000
FEW_FILES = 20
SAMPLED_PARTS = 64  # so that a filter which keeps nothing is found out without reading a whole stream
SHARE = 10
"""One part in this many is held out."""


@dataclass
class HeldOut:
    texts: list[str] = field(default_factory=list)
    how: str = "none"
    complete: bool = True  # False if a split was cut short by the limit
    cuts: dict[str, list[int]] = field(default_factory=dict)  # by file version: a span's start, and characters into it
    dropped: dict[str, int] = field(default_factory=dict)


def hold_out(collection: Collection, split: str, limit: int | None) -> HeldOut:
    """A source's own validation or test split, or else, for validation, a part of its training text."""

    def choose() -> HeldOut:
        if collection.files[split]:
            return _read_split(collection, split, limit or math.inf)
        return _carve(collection, limit or DEFAULT_BYTES)

    if not (collection.files[split] or (split == "validation" and collection.files["train"])):
        return HeldOut()
    key = digest(collection.key, split, limit)
    return HeldOut(**collection.cache.remember("held-out", key, lambda: vars(choose())))


class Exclusions:
    """Keeps the held-out text of all of a corpus's sources, and exact copies of it, out of training."""

    def __init__(self, held_out: Sequence[HeldOut]) -> None:
        self.cuts = {version: cut for each in held_out for version, cut in each.cuts.items()}
        self.hashes = {_hash(text) for each in held_out for text in each.texts}
        self.lengths = {len(text) for each in held_out for text in each.texts}  # spares most documents the hash
        self.key = digest(self.cuts, sorted(self.hashes))

    def training_text(self, collection: Collection, part: Part, dropped: Counter[str]) -> Iterator[Passage]:
        for span in part.spans:
            start, chars = self.cuts.get(span.version, (math.inf, 0))
            if span.start > start:
                continue
            passages = collection.passages(span, dropped)
            for passage in _head(passages, int(chars)) if span.start == start else passages:
                if len(passage.text) in self.lengths and _hash(passage.text) in self.hashes:
                    dropped[HELD_OUT] += 1
                else:
                    yield passage


def _read_split(collection: Collection, split: str, limit: float) -> HeldOut:
    documents: list[list[str]] = []
    dropped: Counter[str] = Counter()
    complete = True
    spans = (span for file in collection.files[split] for span in collection.spans(file))
    for passage in (passage for span in spans for passage in collection.passages(span, dropped)):
        text, data = passage.text, passage.text.encode()
        if len(data) > limit:
            complete = False
            if passage.first and documents:
                break
            text = data[: int(limit)].decode(errors="ignore")
        if passage.first or not documents:
            documents.append([])
        documents[-1].append(text)
        if not complete:
            break
        limit -= len(data)
    how = f"the {split} split" if complete else f"the start of the {split} split"
    return HeldOut(["".join(pieces) for pieces in documents], how, complete, dropped=dropped)


def _carve(collection: Collection, limit: int) -> HeldOut:
    files = collection.files["train"]
    few_texts = len(files) < FEW_FILES and all(span.prose for file in files for span in collection.spans(file)[:1])
    texts, room = ([], limit) if few_texts else _documents(collection, limit)
    documents = HeldOut(texts, "a fixed set of documents")
    if texts and room / 4 <= _size(documents) <= limit:
        return documents
    # Whole books are too large, and the few small documents beside them are no sample of the corpus.
    spread = files[:: math.ceil(len(files) / FEW_FILES)]
    prose = {spans[0].version: spans for spans in map(collection.spans, spread) if spans and spans[0].prose}
    require(
        prose or texts,
        f"{collection.where} has fewer than two different documents, so none can be held out: "
        "check the filters on it, or give validation text of its own (--data.validation_path)",
    )
    held_out = HeldOut(how="the end of each text")
    for version, spans in prose.items():
        text, cut = _tail(collection, spans, max(4, limit // len(prose)))
        if text:
            held_out.texts.append(text)
            held_out.cuts[version] = cut
    choices = [each for each in (held_out, documents) if _size(each)]
    return min(choices, key=lambda each: abs(math.log(_size(each) / max(room, 1))), default=held_out)


def _size(held_out: HeldOut) -> int:
    return sum(len(text.encode()) for text in held_out.texts)


def _documents(collection: Collection, limit: int) -> tuple[list[str], int]:
    """A tenth of a fixed sample, picked by hash, and the bytes wanted. None of fewer than two whole documents."""
    sample: dict[str, str] = {}
    seen = 0
    spans = (span for part in islice(collection.all_parts(), SAMPLED_PARTS) for span in part.spans)
    for passage in (passage for span in spans for passage in collection.passages(span, Counter())):
        if passage.first and passage.last:
            sample[_hash(passage.text)] = passage.text
        if (seen := seen + len(passage.text.encode())) >= SHARE * limit and (len(sample) > 1 or not passage.last):
            break
    if len(sample) < 2:
        return [], limit
    texts, wanted = [], min(limit, seen // SHARE)
    room = wanted
    for _, text in sorted(sample.items())[:-1]:
        if (size := len(text.encode())) <= room:
            texts.append(text)
            room -= size
    return texts or [min(sample.values(), key=lambda text: (len(text), text))], wanted


def _tail(collection: Collection, spans: list[Span], limit: int) -> tuple[str, list[int]]:
    """The last tenth of a file's characters, up to `limit` bytes, and where it starts. Reads only the last spans."""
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
    total = sum(lengths)
    text = text[max(0, len(text) - math.ceil(total / SHARE)) :].encode()[-limit:].decode(errors="ignore")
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


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
