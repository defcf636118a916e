"""Probes: generated tasks that each test one ability of an architecture."""

import math
import zlib
from functools import cached_property
from itertools import accumulate, permutations
from typing import Any, cast

import lightning as L
import numpy as np
import torch
from numpy.typing import NDArray

from lm_lightning.batch import IGNORE, Model
from lm_lightning.data.base import Corpus
from lm_lightning.data.extra_scores import ExtraScores
from lm_lightning.data.loaders import Rank, ScoringLoader
from lm_lightning.data.windows import Arrays, NumberedWindows, Split
from lm_lightning.errors import UserError, require, require_positive
from lm_lightning.tokenization import Tokenizer, load_tokenizer
from lm_lightning.tokenization.plain import SymbolTokenizer

Ids = NDArray[np.int64]

# A checksum of its inputs assigns every possible sequence to one split, so a held-out one is never trained on.
SPLITS = ("validation", "test", *["train"] * 15)
ATTEMPTS = 1000  # to draw a sequence of the wanted split
BLANK = 0
MOST_ELEMENTS = 6  # 720 permutations; the table of their products grows with the square of that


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
        return self.text.name

    def window(self, split: str, length: int, seed: int, number: int) -> Arrays:
        rng = np.random.default_rng([SPLITS.index(split), length, seed, number])
        for _ in range(ATTEMPTS):
            inputs, targets = (np.asarray(ids, "<i8") for ids in self.sequence(rng, length))
            if SPLITS[zlib.crc32(inputs.tobytes()) % len(SPLITS)] == split:
                # An answer counts as one byte, so BPB is bits per answer.
                return {"inputs": inputs, "targets": targets, "bytes": (targets != IGNORE).astype(np.int64)}
        raise UserError(f"{self.describe()} has too few different sequences to hold some out: raise --data.seq_len")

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
        tokenizer = self.adopted_tokenizer or self._own_tokenizer
        require(
            tokenizer.vocab_size >= self.symbols,
            f"{self.describe()} needs {self.symbols} ids, and the vocabulary has {tokenizer.vocab_size}",
        )
        return tokenizer

    def check(self, stage: str) -> None:
        super().check(stage)
        self.window("test" if stage == "test" else "validation", self.seq_len, 0, 0)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"val_sequences": self.val_sequences}

    def facts(self, *, in_full: bool = False) -> dict[str, Any]:
        task = f"{self.describe()}, in generated sequences of {self.seq_len} tokens; chance is {self.chance:.3g}"
        return super().facts() | {"task": task}

    def setup(self, stage: str) -> None:
        """Bring the accuracy along, also into a plain `Trainer`."""
        super().setup(stage)
        if self.trainer:
            Accuracy().join(self.trainer)


class Recall(Probe):
    """Multi-query associative recall (Arora et al., 2023, arXiv:2312.04927).

    A sequence opens with pairs of a key and a value. Each key then comes again at a random place among blanks, and the
    answer is its value.

    Args:
        pairs: Pairs in a sequence. This is the difficulty.
        keys: The number of different keys, and of different values.
    """

    def __init__(self, pairs: int = 16, keys: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(**{"--data.pairs": pairs})
        require(keys >= max(2, pairs), f"{pairs} pairs need --data.keys {max(2, pairs)} or more, not {keys}")
        require(self.seq_len >= 3 * pairs, f"{pairs} pairs need --data.seq_len {3 * pairs} or more, not {self.seq_len}")
        self.pairs, self.keys = pairs, keys
        self.symbols, self.chance = 1 + 2 * keys, 1 / keys

    def sequence(self, rng: np.random.Generator, length: int) -> tuple[Ids, Ids]:
        keys = 1 + rng.choice(self.keys, self.pairs, replace=False)
        values = 1 + self.keys + rng.choice(self.keys, self.pairs, replace=False)
        opening = 2 * self.pairs
        queries = opening + rng.choice(length - opening, self.pairs, replace=False)
        inputs, targets = np.full(length, BLANK), np.full(length, IGNORE)
        inputs[0:opening:2], inputs[1:opening:2] = keys, values
        inputs[queries], targets[queries] = keys, values
        return inputs, targets

    def describe(self) -> str:
        return f"recall of {self.pairs} pairs from {self.keys} keys"


class SelectiveCopy(Probe):
    """Selective copying (Gu and Dao, 2023, arXiv:2312.00752).

    Items lie at random places among blanks. The sequence ends with one marker for each item, and the answer to the
    n-th marker is the n-th item.

    Args:
        items: Items to copy. This is the difficulty.
        alphabet: The number of different items.
    """

    def __init__(self, items: int = 8, alphabet: int = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(**{"--data.items": items})
        require(alphabet >= 2, f"--data.alphabet must be 2 or more, not {alphabet}")
        require(self.seq_len >= 2 * items, f"{items} items need --data.seq_len {2 * items} or more, not {self.seq_len}")
        self.items, self.alphabet = items, alphabet
        self.symbols, self.chance = alphabet + 2, 1 / alphabet

    def sequence(self, rng: np.random.Generator, length: int) -> tuple[Ids, Ids]:
        items = 1 + rng.integers(self.alphabet, size=self.items)
        places = np.sort(rng.choice(length - self.items, self.items, replace=False))
        inputs, targets = np.full(length, BLANK), np.full(length, IGNORE)
        inputs[places] = items
        inputs[-self.items :], targets[-self.items :] = self.alphabet + 1, items
        return inputs, targets

    def describe(self) -> str:
        return f"selective copying of {self.items} items from an alphabet of {self.alphabet}"


class StateTracking(Probe):
    """Composed permutations (Merrill et al., 2024, arXiv:2404.08819).

    Each token is a permutation, numbered in lexicographic order. The answer at each position is the arrangement after
    all permutations so far.

    Args:
        elements: How many things are permuted. This is the difficulty: 2 is parity, and 5 is far harder.
    """

    def __init__(self, elements: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require(2 <= elements <= MOST_ELEMENTS, f"--data.elements must be from 2 to {MOST_ELEMENTS}, not {elements}")
        self.elements = elements
        self.symbols = math.factorial(elements)
        self.chance = 1 / self.symbols

    @cached_property
    def products(self) -> list[list[int]]:
        """`products[state][move]` is the number of the arrangement that `move` makes of `state`."""
        numbers = {order: number for number, order in enumerate(permutations(range(self.elements)))}
        return [[numbers[tuple(state[place] for place in move)] for move in numbers] for state in numbers]

    def sequence(self, rng: np.random.Generator, length: int) -> tuple[Ids, Ids]:
        moves, products = rng.integers(self.symbols, size=length), self.products
        return moves, np.array(list(accumulate(moves.tolist(), lambda state, move: products[state][move])))

    def describe(self) -> str:
        return "parity" if self.elements == 2 else f"composed permutations of {self.elements} elements"


class Accuracy(ExtraScores):
    """Reports `val/accuracy`, the share of answers for which the likeliest token is right, and `val/chance`.

    `val/accuracy_2x` is the same on sequences twice as long. It is left out if the model refuses that length.
    """

    def score(self, trainer: L.Trainer, model: L.LightningModule) -> dict[str, float]:
        probe = trainer.datamodule  # type: ignore[attr-defined]
        if trainer.sanity_checking or not isinstance(probe, Probe):  # the trainer may have moved on to another corpus
            return {}
        prefix = "test" if trainer.testing else "val"
        scores = {f"{prefix}/chance": probe.chance}
        max_len = cast(Model, model).max_len
        for factor in (1, *probe.longer):
            if max_len is None or factor * probe.seq_len <= max_len:
                name = "accuracy" if factor == 1 else f"accuracy_{factor}x"
                scores[f"{prefix}/{name}"] = _accuracy(trainer, model, probe, factor)
        return scores


def _accuracy(trainer: L.Trainer, model: L.LightningModule, probe: Probe, factor: int) -> float:
    windows = probe.scoring_windows("test" if trainer.testing else "validation", factor)
    counts = torch.zeros(2, dtype=torch.long, device=model.device)  # right answers, and all answers
    for batch in ScoringLoader(windows, max(1, probe.batch_size // factor), Rank.of(trainer)):
        inputs, targets = batch["inputs"].to(model.device), batch["targets"].to(model.device)
        with trainer.precision_plugin.forward_context():
            guesses = model(inputs).argmax(-1)
        counts += torch.stack([(guesses == targets).sum(), (targets != IGNORE).sum()])
    right, answers = trainer.strategy.reduce(counts, reduce_op="sum").tolist()
    return right / answers
