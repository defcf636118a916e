"""Named texts that a corpus of any kind scores beside its own validation text."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import lightning as L

from lm_lightning.data.cache import CacheFolder
from lm_lightning.data.corpus_text import CorpusText, Options, Pins
from lm_lightning.data.extra_scores import ExtraScores
from lm_lightning.data.loaders import Rank, ScoringLoader
from lm_lightning.data.sources.local import LocalFiles
from lm_lightning.data.sources.source import Source, as_source
from lm_lightning.data.text.held_out import HeldOut, hold_out
from lm_lightning.data.text.scoring import ScoringProtocol, TextWindows
from lm_lightning.data.text.shards import Markers
from lm_lightning.errors import require
from lm_lightning.metrics import TextMetrics, sum_device

OPTION = "--data.validation_sets"


@dataclass
class ValidationSet:
    """Local running text. No option of the corpus filters or shortens it, so every corpus scores the same text."""

    source: Source
    cache: CacheFolder

    @cached_property
    def files(self) -> LocalFiles:
        """The validation files under the path. If there are none, all of its files count as such."""
        return LocalFiles(replace(self.source, validation_path=self.source.path), self.cache, min_chars=0)

    @cached_property
    def text(self) -> HeldOut:
        text = hold_out(self.files, "validation", None, Pins())
        require(text.bytes, f"{self.source.path} in {OPTION} has no text: check the file, and the filters on it")
        return text


def read_option(entries: dict[str, Any], cache: CacheFolder) -> dict[str, ValidationSet]:
    """Each entry is a path, or the fields of a `Source`. Nothing is read yet."""
    sets = {}
    for name, entry in entries.items():
        require(
            isinstance(name, str) and re.fullmatch(r"[\w-]+", name) and name != "position",
            f"{name!r} cannot name a set in {OPTION}: use a word other than `position`, as in '{{wiki: PATH}}'",
        )
        require(entry, f"The set {name} in {OPTION} has no path: write '{{{name}: PATH}}', with the space")
        fields = entry if isinstance(entry, dict | Source) else {"path": entry}
        sets[name] = ValidationSet(as_source(fields, OPTION), cache)
    return sets


class WithSets(Options, Protocol):
    """What the validation sets read from their `Corpus`."""

    batch_size: int
    validation_sets: dict[str, ValidationSet]

    @property
    def text(self) -> CorpusText: ...


def check_sets(corpus: WithSets) -> None:
    """Read the sets now, so that their faults are raised before training."""
    sources = corpus.text.names
    for name, each in corpus.validation_sets.items():
        require(
            len(sources) == 1 or name not in sources,
            f"val/{name}/bpb would be the score of both a source and a validation set: give one another name",
        )
        _ = each.text, _protocol(corpus)


def _protocol(corpus: WithSets) -> ScoringProtocol:
    use_bos = corpus.text.pins.use_bos
    markers = Markers.of(corpus.tokenizer, corpus.separator_id, corpus.insert_separator, use_bos=use_bos)
    return ScoringProtocol.full(corpus.seq_len, corpus.stride, markers)


class SetScores(ExtraScores):
    """Reports `val/NAME/bpb` and so on for each validation set of a corpus. The loss is that of the next token."""

    def __init__(self, corpus: WithSets) -> None:
        self.corpus = corpus

    @cached_property
    def windows(self) -> dict[str, TextWindows]:
        corpus = self.corpus
        sets = corpus.validation_sets.items()
        return {name: TextWindows([each.text], corpus.tokenizer, _protocol(corpus)) for name, each in sets}

    def score(self, trainer: L.Trainer, model: L.LightningModule) -> dict[str, float]:
        is_quick_check = trainer.sanity_checking and trainer.num_sanity_val_steps != math.inf
        if trainer.testing or is_quick_check or trainer.datamodule is not self.corpus:  # type: ignore[attr-defined]
            return {}
        scores: dict[str, float] = {}
        for name, windows in self.windows.items():
            metrics = TextMetrics().to(sum_device(model.device))
            for index, batch in enumerate(ScoringLoader(windows, self.corpus.batch_size, Rank.of(trainer))):
                batch = trainer.strategy.batch_to_device(batch)
                with trainer.precision_plugin.forward_context():
                    metrics.update(model.predict_step(batch, index), batch)
            scores |= {f"val/{name}/{key}": value for key, value in metrics.compute().items() if "/" not in key}
        return scores
