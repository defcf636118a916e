"""A corpus's place in its text, and how a checkpoint saves and restores it. `state.py` describes the stored form."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

from lightning.pytorch import Trainer

from lm_lightning.data import state
from lm_lightning.data.corpus_text import CorpusText, Pins
from lm_lightning.data.fingerprints import TrainedText
from lm_lightning.data.loaders import Progress
from lm_lightning.data.sources.source import Source
from lm_lightning.data.windows import Position, Positions, Windows
from lm_lightning.errors import printable
from lm_lightning.migrate import data_state

log = logging.getLogger(__name__)


class Marked(Protocol):
    """What a bookmark reads from its `Corpus`."""

    trainer: Trainer | None

    @property
    def text(self) -> CorpusText: ...
    def sources(self) -> Sequence[Source]: ...
    def training_windows(self) -> Windows: ...
    def identity(self) -> dict[str, Any]: ...


class Bookmark:
    """Which version of its text a run reads, how far it has come, and what its weights were trained on before."""

    def __init__(self, corpus: Marked) -> None:
        self.corpus = corpus
        self.pins = Pins()
        self.inherited: TrainedText | None = None  # what the weights were trained on before this run or resume
        self._parent: tuple[state.State, Positions] | None = None  # the state that `branch` took, and its own start

    @cached_property
    def progress(self) -> Progress:
        return Progress(len(self.corpus.text.names))

    @property
    def position(self) -> Positions:
        """For each source, the position at which the trainer's current step starts."""
        return self.progress.at(self.corpus.trainer)

    @property
    def trained_text(self) -> TrainedText:
        """The record of the corpus's training text, and of all that the weights were trained on before."""
        record = self.corpus.text.record
        return self.inherited + record if self.inherited else record

    def dump(self) -> state.State:
        text = self.corpus.text
        pins = replace(self.pins, commits=text.commits())
        return state.dump(self.corpus.identity(), text.names, self.position, pins, self.trained_text)

    def pin(self, saved: state.State) -> None:
        """Read the text as a saved run did: for example, at its commits of Hub datasets."""
        self.pins = Pins(**data_state(saved)["pins"])

    def load(self, saved: state.State) -> None:
        """Resume from a saved position. Refuses other text or other settings."""
        saved = data_state(saved)
        if self._parent and saved == self._parent[0]:  # Lightning loads the checkpoint that the branch started from
            self.progress.reset(self._parent[1])
            return
        self.pin(saved)
        corpus, positions = self.corpus, state.positions(saved)
        locations = [collection.where for collection in corpus.text.collections]
        for index in state.compare(saved, corpus.identity(), locations):
            positions[index] = corpus.training_windows().next_pass(positions[index])
            if positions[index] != self.position[index]:  # `fit` loads the state twice
                where = printable(locations[index])
                log.warning(f"{where} now reads differently than when the run started, so its next pass starts here.")
        if len(positions) > 1:  # the metrics of a mixture keep their keys when a folder is renamed
            corpus.text.names = [source["name"] for source in saved["sources"]]
        self.progress.reset(tuple(positions))
        self.inherited = TrainedText.load(saved["trained"])

    def branch(self, saved: state.State) -> bool:
        """Like `load`, but the sources, weights and validation sets may be new. Return whether any is."""
        corpus, saved = self.corpus, data_state(saved)
        self.pin(saved)
        if corpus.sources():
            changed = state.branched(saved, corpus.identity(), corpus.text.names, corpus.text.commits())
        else:
            changed = state.with_new_sets(saved, corpus.identity())
        self.load(changed or saved)
        if changed:
            self._parent = saved, self.position
            sources = zip(corpus.text.names, self.position, strict=True)
            new = ", ".join(name for name, position in sources if position == Position())
            log.info(f"The branch changes the run's data from here on. Sources that start afresh: {new or 'none'}.")
        return bool(changed)
