"""The base class of the probes."""

import zlib
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_lightning.batch import IGNORE
from lm_lightning.data.base import Corpus
from lm_lightning.data.probes.accuracy import Accuracy
from lm_lightning.data.rank import Arrays
from lm_lightning.data.sampling.windows import NumberedWindows
from lm_lightning.data.scoring.held_out import Split
from lm_lightning.data.sources.source import Source
from lm_lightning.errors import UserError, require, require_positive
from lm_lightning.tokenization import Tokenizer, load_tokenizer
from lm_lightning.tokenization.symbols import SymbolTokenizer

Ids = NDArray[np.int64]

# A checksum of its inputs assigns every possible sequence to one split, so a held-out one is never trained on.
SPLITS = ("validation", "test", *["train"] * 15)
ATTEMPTS = 1000  # to draw a sequence of the wanted split


class Probe(Corpus):
    """A generated task. A subclass sets `symbols` and `chance`, and writes `sequence`.

    Args:
        seq_len: Tokens in a sequence.
        batch_size: Sequences in a micro-batch, on each device.
        val_sequences: Sequences to score in a split, at each length.
        longer: Also score sequences of these multiples of seq_len, as `val/accuracy_2x` and so on.
        tokenizer: By default one id for each symbol. With any other, the symbols are its first ids.
        num_workers: Has no effect, because a probe reads no files.
        cache_dir: Has no effect, because a probe stores nothing.
    """

    FREE_ON_RESUME = Corpus.FREE_ON_RESUME | {"longer"}
    symbols: int  # the number of ids that the task uses
    chance: float  # the accuracy of a guess among all possible answers

    def __init__(
        self,
        seq_len: int | None = 64,
        batch_size: int = 32,
        val_sequences: int = 256,
        longer: tuple[int, ...] = (2, 4),
        tokenizer: str | None = None,
        num_workers: int = 1,
        cache_dir: str | None = None,
    ) -> None:
        super().__init__(64 if seq_len is None else seq_len, batch_size, num_workers, tokenizer, cache_dir)
        require_positive(**{"--data.val_sequences": val_sequences})
        require(all(factor > 1 for factor in longer), f"--data.longer takes multiples from 2 up, not {list(longer)}")
        self.val_sequences = val_sequences
        self.longer = sorted(set(longer))
        self._held_out: dict[tuple[Split, int], list[Arrays]] = {}

    def sequence(self, rng: np.random.Generator, length: int) -> tuple[Ids, Ids]:
        """Draw `length` inputs and their targets. `targets[t]` is the answer after `inputs[t]`, or IGNORE."""
        raise NotImplementedError

    def describe(self) -> str:
        """The task and its difficulty, in a few words."""
        return self.name

    def window(self, split: str, length: int, seed: int, number: int) -> Arrays:
        rng = np.random.default_rng([SPLITS.index(split), length, seed, number])
        for _ in range(ATTEMPTS):
            inputs, targets = (np.asarray(ids, "<i8") for ids in self.sequence(rng, length))
            if SPLITS[zlib.crc32(inputs.tobytes()) % len(SPLITS)] == split:
                # An answer counts as one byte, so BPB is bits per answer.
                return {"inputs": inputs, "targets": targets, "bytes": (targets != IGNORE).astype(np.int64)}
        raise UserError(f"{self.describe()} has too few different sequences to hold some out: raise --data.seq_len")

    def sources(self) -> list[Source]:
        return []

    def training_windows(self) -> NumberedWindows:
        return NumberedWindows(lambda number: self.window("train", self.seq_len, self.seed, number))

    def scoring_windows(self, split: Split, factor: int = 1) -> list[Arrays]:
        """The held-out sequences of `factor` times the training length. They are the same for every seed."""
        length = factor * self.seq_len
        if (split, length) not in self._held_out:
            self._held_out[split, length] = [self.window(split, length, 0, n) for n in range(self.val_sequences)]
        return self._held_out[split, length]

    @cached_property
    def _own_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_name) if self.tokenizer_name else SymbolTokenizer(self.symbols)

    @property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self._adopted or self._own_tokenizer
        require(
            tokenizer.vocab_size >= self.symbols,
            f"{self.describe()} needs {self.symbols} ids, and the vocabulary has {tokenizer.vocab_size}",
        )
        return tokenizer

    def check(self, stage: str) -> None:
        super().check(stage)
        self.window("test" if stage == "test" else "validation", self.seq_len, 0, 0)

    def summary(self) -> str:
        return f"{self.describe()}, in generated sequences of {self.seq_len} tokens; chance is {self.chance:.3g}"

    def setup(self, stage: str) -> None:
        """Bring the accuracy along, also into a plain `Trainer`. A data module has no `configure_callbacks`."""
        super().setup(stage)
        trainer: Any = self.trainer
        if trainer and not any(isinstance(callback, Accuracy) for callback in trainer.callbacks):
            trainer.callbacks.append(Accuracy())
