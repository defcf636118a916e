"""The stand-in for the text of a corpus that generates its windows."""

from typing import Any, Protocol

import numpy as np
from lightning.pytorch import Trainer

from lm_lightning.batch import IGNORE
from lm_lightning.data.cache import digest
from lm_lightning.data.corpus_text import CorpusText, Options
from lm_lightning.data.windows import Arrays, NumberedWindows, Windows
from lm_lightning.errors import require


class Generator(Options, Protocol):
    trainer: Trainer | None

    def training_windows(self) -> Windows: ...


class GeneratedText(CorpusText):
    """There are no files to hash, sample or check, so the first training windows are used instead."""

    corpus: Generator

    def _first_windows(self) -> list[Arrays]:
        windows = self.corpus.training_windows()
        return list(map(windows.window, range(windows.compared))) if isinstance(windows, NumberedWindows) else []

    def check(self, stage: str) -> None:
        corpus = self.corpus
        if stage != "fit" or corpus.trainer:  # under a plain trainer, the model may have more ids than the tokenizer
            return
        for window in self._first_windows():
            tokenizer, targets = corpus.tokenizer, window["targets"]
            ids = np.concatenate([window["inputs"], targets[targets != IGNORE]])
            require(
                ids.min() >= 0 and ids.max() < tokenizer.vocab_size,
                f"A window of {type(corpus).__name__} has ids from {ids.min()} to {ids.max()}, and the tokenizer "
                f"{tokenizer.name} has 0 to {tokenizer.vocab_size - 1}: change the ids, or --data.tokenizer",
            )

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if first := self._first_windows():
            identity["content"] = digest([[each["inputs"].tolist(), each["targets"].tolist()] for each in first])
        return identity

    def facts(self, *, in_full: bool) -> dict[str, Any]:
        facts = super().facts(in_full=in_full)
        if in_full and (first := self._first_windows()):
            facts["sample"] = self.corpus.tokenizer.decode(first[0]["inputs"].tolist())
        return facts
