"""A corpus's running text: its opened sources, split into training text and held-out text."""

import glob
import lzma
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from tqdm import tqdm

from lm_lightning.data.cache import digest
from lm_lightning.data.corpus_text import CorpusText, Options, Overlap, Pins
from lm_lightning.data.facts import counted
from lm_lightning.data.fingerprints import UNKNOWN, TrainedText
from lm_lightning.data.sources.collection import Collection
from lm_lightning.data.sources.hub import HUB_ID, HubFiles
from lm_lightning.data.sources.local import LocalFiles
from lm_lightning.data.sources.source import Source
from lm_lightning.data.text import vocabulary
from lm_lightning.data.text.held_out import Exclusions, HeldOut, hold_out
from lm_lightning.data.text.mixture import Mixture, phases_of
from lm_lightning.data.text.order import Order, TokenWindows
from lm_lightning.data.text.scoring import ScoringProtocol, TextWindows
from lm_lightning.data.text.shards import Markers, ShardStore
from lm_lightning.data.text.survey import Survey, sample_training_text
from lm_lightning.data.text.validation_sets import WithSets
from lm_lightning.data.windows import Positions, Split
from lm_lightning.errors import require
from lm_lightning.tokenization import Tokenizer, load_tokenizer

COMPRESSED_BYTES = 2**22
"""`xz_bpb` is measured on at most this much text."""


def open_source(source: Source, commit: str | None, corpus: Options) -> Collection:
    """Open a path that exists on this machine as local files, and any other as a Hub dataset."""
    path = source.path
    if os.path.exists(os.path.expanduser(path)) or glob.has_magic(path):  # noqa: PTH110, PTH111 (these never raise)
        return LocalFiles(source, corpus.cache, corpus.min_chars)
    require(
        HUB_ID.fullmatch(path),
        f"{path} does not exist: give a file, a folder, a glob, or a Hub id with its owner (Salesforce/wikitext)",
    )
    return HubFiles(source, corpus.cache, corpus.min_chars, corpus.retry_seconds, commit)


class RunningText(CorpusText):
    """Documents from one or more sources. They are tokenised a shard at a time, as training needs them."""

    corpus: WithSets

    def __init__(self, corpus: WithSets, pins: Pins, sources: Sequence[Source]) -> None:
        super().__init__(corpus, pins, _unique_names([source.label for source in sources]))
        self.sources = sources
        self.phases = phases_of(sources)
        self.shares = self.phases[0].shares
        self._held_out: dict[Split, list[HeldOut]] = {}

    def open(self, source: Source, commit: str | None) -> Collection:
        """Find a source's files. `commit` is set when the run is pinned to a version of a Hub dataset."""
        return open_source(source, commit, self.corpus)

    @cached_property
    def collections(self) -> list[Collection]:
        pairs = zip(self.sources, self.names, strict=True)
        collections = [self.open(source, self.pins.commits.get(name)) for source, name in pairs]
        for name, each in self.corpus.validation_sets.items():
            for collection in collections:
                collection.leave_out(each.files.versions("validation"), f"in the validation set {name}")
                require(
                    any(collection.files.values()),
                    f"All of {collection.where} is in the validation set {name}, which is never trained on: "
                    "give the two different text",
                )
        return collections

    @cached_property
    def is_finite(self) -> bool:  # type: ignore[override]
        is_capped = self.corpus.max_documents or self.corpus.max_tokens
        return bool(is_capped) or not any(collection.streamed for collection in self.collections)

    # Held-out text

    def held_out(self, split: Split) -> list[HeldOut]:
        """Each source's text for a split, which may be empty."""
        if split not in self._held_out:
            limit = self.corpus.val_bytes
            self._held_out[split] = [hold_out(collection, split, limit, self.pins) for collection in self.collections]
        return self._held_out[split]

    def scored(self, split: Split) -> list[HeldOut]:
        """Like `held_out`, but refuses a source that has no text to score."""
        for collection, held_out in zip(self.collections, self.held_out(split), strict=True):
            other = "test" if split == "validation" else "validate"
            remedy = f"use {other}" if held_out.how == "none" else "check its text, and the filters on it"
            require(held_out.bytes, f"{_location(collection, split)} has no {split} text: {remedy}")
        return self.held_out(split)

    def held_out_text(self, split: Split, *, whole: bool) -> Iterator[str]:
        for held_out in self.scored(split):
            yield from held_out.documents() if whole else (passage.text for passage in held_out.passages())

    def is_cut_short(self, split: Split) -> bool:
        return not all(held_out.complete for held_out in self.scored(split))

    @cached_property
    def exclusions(self) -> Exclusions:
        for collection in self.collections:
            require(
                collection.files["train"],
                f"{collection.where} has only validation or test text, which is never trained on: "
                "give training text, or use validate or test",
            )
        return Exclusions(self._all_held_out())

    def _all_held_out(self) -> list[HeldOut]:
        sets = [each.text for each in self.corpus.validation_sets.values()]
        return self.held_out("validation") + self.held_out("test") + sets

    # Tokens and windows

    def make_tokenizer(self, name: str) -> Tokenizer:
        if name.startswith("bpe:"):
            shares = np.mean([phase.shares for phase in self.phases], axis=0).tolist()
            tokenizer = vocabulary.trained_bpe(self._training_text(), shares, name)
        else:
            tokenizer = load_tokenizer(name)
        return vocabulary.reduced(self._training_text(), tokenizer) if self.corpus.reduce_vocab else tokenizer

    def _training_text(self) -> vocabulary.TrainingText:
        return vocabulary.TrainingText(self.collections, self.exclusions, self.corpus.cache)

    @property
    def markers(self) -> Markers:
        corpus = self.corpus
        return Markers.of(corpus.tokenizer, corpus.separator_id, corpus.insert_separator, use_bos=self.pins.use_bos)

    @property
    def orders(self) -> list[Order]:
        """For each source, the order in which its tokens are read."""
        corpus, seeds = self.corpus, dict(enumerate(self.pins.source_seeds))
        return [
            Order(
                collection,
                ShardStore(collection, self.exclusions, corpus.tokenizer, self.markers),
                seed=(corpus.seed, seeds.get(index, index)),
                seq_len=corpus.seq_len,
                shuffle_documents=corpus.shuffle_documents,
                max_documents=corpus.max_documents,
                max_tokens=corpus.max_tokens,
                threads=1 + corpus.num_workers,
            )
            for index, collection in enumerate(self.collections)
        ]

    @property
    def mixture(self) -> Mixture:
        return Mixture(self.phases, self.corpus.seq_len, self.pins.mixture_start)

    def tokens_of_each(self, tokens: float) -> list[float]:
        return self.mixture.tokens_of_each(tokens)

    def training_windows(self) -> TokenWindows:
        return TokenWindows(self.orders, self.mixture, self.names, self.markers, self.is_finite)

    def scoring_protocol(self) -> ScoringProtocol:
        """How held-out text is cut into windows."""
        return ScoringProtocol.full(self.corpus.seq_len, self.corpus.stride, self.markers)

    def scoring_windows(self, split: Split) -> TextWindows:
        return TextWindows(self.scored(split), self.corpus.tokenizer, self.scoring_protocol())

    def check(self, stage: str) -> None:
        if stage == "fit":
            for collection in self.collections:
                if not collection.streamed:
                    collection.columns()  # asks which column to read, if that is unclear
            _ = self.surveys
        self.scored("test" if stage == "test" else "validation")
        self.scoring_protocol()

    def prepare(self, tokens: float | None) -> dict[str, int]:
        require(tokens or self.is_finite, f"{'+'.join(self.names)} is a stream: say how much to prepare, with --tokens")
        sources = list(zip(self.names, self.orders, self.tokens_of_each(tokens or 0), strict=True))
        size = sum(count * order.store.dtype.itemsize for _, order, count in sources if order.collection.streamed)
        require(
            size <= self.corpus.cache.limit_bytes,
            f"{tokens or 0:,.0f} tokens take {size / 1e9:.3g} GB, more than the cache keeps: raise --data.cache_gb",
        )
        for collection in self.collections:
            collection.columns()  # caches them for `fit`'s header, since `fit` may run offline
        # `fit` reads the start of every source, even of one whose weight is 0.
        return {name: _build(order.on_all_cores(), name, tokens and max(count, 1)) for name, order, count in sources}

    # What was trained on

    @cached_property
    def surveys(self) -> list[Survey]:
        """Reads through the training text of each local source."""
        validation, test, exclusions = self.held_out("validation"), self.held_out("test"), self.exclusions
        scored, surveys = self._all_held_out(), []
        for index, collection in enumerate(self.collections):
            sample = None if collection.streamed else sample_training_text(collection, exclusions, scored)
            surveys.append(Survey(collection, validation[index], test[index], sample))
        return surveys

    @cached_property
    def record(self) -> TrainedText:
        """A source that was not read whole is listed, with a digest of its validation text."""
        trained = TrainedText()
        for name, survey in zip(self.names, self.surveys, strict=True):
            record = TrainedText.load(survey.sample.record) if survey.sample else UNKNOWN
            unread = {"name": name, "revision": survey.collection.version, "held_out": survey.validation.digest}
            trained += record if record.complete else replace(record, unread=[unread])
        return trained

    def _compare(self, split: Split, trained: TrainedText) -> Iterator[Overlap]:
        filters = {"min_chars": self.corpus.min_chars, "val_bytes": self.corpus.val_bytes}
        for name, collection, held_out in zip(self.names, self.collections, self.held_out(split), strict=True):
            # Of a source without fingerprints, only the text that its run held out is known to be untrained.
            now = _source_identity(collection, held_out) | filters
            runs = [run for run in trained.unread if run["name"] == name or run["revision"] == collection.version]
            is_doubtful = held_out.carved and not all(_holds_out_the_same(run, now) for run in runs)
            share = trained.share_of_documents(held_out.sample())
            yield Overlap(_location(collection, split), share, held_out.bytes, is_doubtful)

    # Reports

    def identity(self) -> dict[str, Any]:
        corpus, protocol = self.corpus, self.scoring_protocol()
        sources = []
        for survey in self.surveys:
            reading = None  # a stream is not read ahead
            if sample := survey.sample:
                reading = digest(sample.documents, sample.bytes, [part.key for part in survey.collection.all_parts()])
            sources.append(_source_identity(survey.collection, survey.validation) | {"reading": reading})
        return {
            "separator": self.markers.separator,
            "bos": self.markers.bos,
            "insert_separator": corpus.insert_separator,
            "min_chars": corpus.min_chars,
            "max_documents": corpus.max_documents,
            "max_tokens": corpus.max_tokens,
            "shuffle_documents": corpus.shuffle_documents,
            "val_bytes": corpus.val_bytes,
            "protocol": protocol.name,
            "stride": protocol.stride,
            "shares": self.shares if len(self.phases) == 1 else [list(phase) for phase in self.phases],
            "sources": sources,
        }

    def facts(self, *, in_full: bool) -> dict[str, Any]:
        sources = []
        for index, (name, survey, order) in enumerate(zip(self.names, self.surveys, self.orders, strict=True)):
            later = {phase.tokens: phase.shares[index] for phase in self.phases[1:]}
            source = {"name": name, "share": self.shares[index], "later_shares": later}
            sources.append(source | survey.facts(order, in_full=in_full))
        return {"sources": sources}

    def warnings(self) -> Iterator[str]:
        for survey in self.surveys:
            yield from survey.warnings()
        if adopted := self.corpus.adopted_tokenizer:
            text = self._training_text()
            samples = (
                held_out.passages() if collection.streamed else text.passages(collection, collection.all_parts())
                for collection, held_out in zip(self.collections, self.held_out("validation"), strict=True)
            )
            yield from vocabulary.adoption_warnings(adopted, self.corpus.reduce_vocab, samples)
        yield from super().warnings()

    def report(self, split: Split, share: float) -> dict[str, Any]:
        texts, protocol = self.scored(split), self.scoring_protocol()
        wanted = min(COMPRESSED_BYTES, round(share * sum(each.bytes for each in texts)))
        start, spelled = bytearray(), 0
        for text in self.held_out_text(split, whole=False):
            spelled += self.corpus.tokenizer.spelled_bytes(text)
            if len(start) < wanted:
                start += text.encode()[: wanted - len(start)]
        # This is `xz -9`, with a dictionary no larger than the text, which saves 600 MB of memory.
        settings = {"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": COMPRESSED_BYTES}
        return {
            "protocol": protocol.name,
            "window": protocol.window,
            "stride": protocol.stride,
            "spelled_bytes": spelled,
            "xz_bpb": 8 * len(lzma.compress(start, filters=[settings])) / len(start) if start else None,
        }

    def closing_notes(self, positions: Positions) -> Iterator[str]:
        """Name the sources of a mixture that were repeated."""
        for name, position in zip(self.names, positions, strict=True):
            if len(self.names) > 1 and position.cursor.passes:
                yield f"{name} was read in full {counted(position.cursor.passes, 'time')}"


def _location(collection: Collection, split: Split) -> str:
    """Where a source's text for a split comes from."""
    if split == "validation" and collection.source.validation_path:
        return collection.source.validation_path
    return collection.where


def _source_identity(collection: Collection, validation: HeldOut) -> dict[str, Any]:
    """`state.py` describes these keys."""
    carved = None
    if validation.carved:
        carved = "ends" if validation.cuts else "documents"
    return {
        "revision": collection.version,
        "asked_revision": collection.source.revision,
        "selection": digest(collection.options.identity, collection.files["train"] if collection.streamed else None),
        "held_out": validation.digest,
        "held_out_bytes": validation.bytes,
        "carved": carved,
    }


def _holds_out_the_same(run: dict[str, Any], now: dict[str, Any]) -> bool:
    """Compare the digests of the validation text. If the run recorded none, compare all that it did record."""
    names = ["held_out"] if "held_out" in run else run.keys() - {"name"}
    return all(run[name] == now[name] for name in names)


def _build(order: Order, name: str, tokens: float | None) -> int:
    """Build the shards that hold a source's first `tokens`, or a whole pass. Return how many tokens they hold."""
    if tokens or order.collection.streamed:
        bar = tqdm(desc=name, total=tokens, unit="token", unit_scale=True)
    else:
        bar = tqdm(desc=name, total=len(list(order.collection.all_parts())), unit="shard")
    windows = tokens / order.seq_len + 1 if tokens else math.inf
    with bar:
        return order.seq_len * order.build(windows, lambda ids: bar.update(len(ids) if bar.unit == "token" else 1))


def _unique_names(labels: list[str]) -> list[str]:
    """Number the labels that would clash in metric keys: repeated ones, and `position`, as in `val/position/N`."""
    taken = [*labels, "position"] if len(labels) > 1 else labels
    return [f"{label}-{number}" if taken.count(label) > 1 else label for number, label in enumerate(labels, 1)]
