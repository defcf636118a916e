"""A corpus's text before it is tokenised: the opened sources, split into training text and held-out text."""

import glob
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain

from lm_lightning.data.scoring.held_out import Exclusions, HeldOut, Split, hold_out
from lm_lightning.data.scoring.training_sample import TrainingSample, sample_training_text
from lm_lightning.data.sources.collection import Collection
from lm_lightning.data.sources.hub import HUB_ID, HubFiles
from lm_lightning.data.sources.local import LocalFiles
from lm_lightning.data.sources.source import Source
from lm_lightning.data.store.cache import CacheFolder
from lm_lightning.errors import require
from lm_lightning.tokenization import Tokenizer


def open_source(
    source: Source, commit: str | None, cache: CacheFolder, min_chars: int, retry_seconds: float
) -> Collection:
    """Open a path that exists on this machine as local files, and any other as a Hub dataset."""
    path = source.path
    if os.path.exists(os.path.expanduser(path)) or glob.has_magic(path):  # noqa: PTH110, PTH111 (these never raise)
        return LocalFiles(source, cache, min_chars)
    require(
        HUB_ID.fullmatch(path),
        f"{path} does not exist: give a file, a folder, a glob, or a Hub id with its owner (Salesforce/wikitext)",
    )
    return HubFiles(source, cache, min_chars, retry_seconds, commit)


class CorpusText:
    """Everything here is computed on first use and then kept. To read other commits, a corpus makes a new one.

    Args:
        sources: The corpus's sources.
        opener: Finds a source's files, at a commit if one is given.
        val_bytes: The most text to score from each source.
        rules: The version of the data rules.
        commits: The commits of Hub datasets to read, by source name.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        opener: Callable[[Source, str | None], Collection],
        val_bytes: int | None,
        rules: int,
        commits: dict[str, str],
    ) -> None:
        self.sources = sources
        self.opener = opener
        self.val_bytes = val_bytes
        self.rules = rules
        self.commits = commits
        self.names = _unique_names([source.label for source in sources])
        self.shares = [source.weight / sum(each.weight for each in sources) for source in sources]
        self.tokenizer: Tokenizer | None = None  # kept with the text, because it may be fitted to it
        self._held_out: dict[Split, list[HeldOut]] = {}

    @cached_property
    def collections(self) -> list[Collection]:
        pairs = zip(self.sources, self.names, strict=True)
        return [self.opener(source, self.commits.get(name)) for source, name in pairs]

    def local_files(self) -> Iterator[str]:
        for collection in self.collections:
            if not collection.streamed:
                yield from chain.from_iterable(collection.files.values())

    def held_out(self, split: Split) -> list[HeldOut]:
        """Each source's text for a split, which may be empty."""
        if split not in self._held_out:
            self._held_out[split] = [hold_out(collection, split, self.val_bytes) for collection in self.collections]
        return self._held_out[split]

    def scored(self, split: Split) -> list[HeldOut]:
        """Like `held_out`, but refuses a source that has no text to score."""
        for collection, held_out in zip(self.collections, self.held_out(split), strict=True):
            other = "test" if split == "validation" else "validate"
            remedy = f"use {other}" if held_out.how == "none" else "check its text, and the filters on it"
            where = (collection.source.validation_path if split == "validation" else None) or collection.where
            require(held_out.bytes, f"{where} has no {split} text: {remedy}")
        return self.held_out(split)

    def check_training_text(self) -> None:
        """Raise the faults that reading the training text would meet. Saving a checkpoint then needs no text."""
        for collection in self.collections:
            if not collection.streamed:
                collection.columns()  # asks which column to read, if that is unclear
        _ = self.samples

    @cached_property
    def exclusions(self) -> Exclusions:
        for collection in self.collections:
            require(
                collection.files["train"],
                f"{collection.where} has only validation or test text, which is never trained on: "
                "give training text, or use validate or test",
            )
        return Exclusions(self.held_out("validation") + self.held_out("test"), self.rules)

    @cached_property
    def samples(self) -> list[TrainingSample | None]:
        """What a read through each local source's training text finds. None for a stream, which is not read ahead."""
        scored = self.held_out("validation") + self.held_out("test")
        return [
            None if collection.streamed else sample_training_text(collection, self.exclusions, scored)
            for collection in self.collections
        ]


def _unique_names(labels: list[str]) -> list[str]:
    """Number the labels that would clash in metric keys: repeated ones, and `position`, as in `val/position/N`."""
    taken = [*labels, "position"] if len(labels) > 1 else labels
    return [f"{label}-{number}" if taken.count(label) > 1 else label for number, label in enumerate(labels, 1)]
