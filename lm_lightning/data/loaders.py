"""The loaders, which deal windows to the ranks and stack them into batches of tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from threading import Event
from typing import Any, Protocol, Self

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer

from lm_lightning.batch import ENDLESS_BATCHES, IGNORE, Batch
from lm_lightning.data.background import start, wait
from lm_lightning.data.windows import Arrays, Position, Positions, ScoringWindows, Split, Windows, stack
from lm_lightning.errors import require

BLANK = {"targets": IGNORE, "rejected": IGNORE, "bytes": 0, "is_text": False}
"""What turns a copy of a window into padding."""


@dataclass(frozen=True)
class Rank:
    """This process's index among the data-parallel ranks, and its device."""

    index: int = 0
    count: int = 1
    on_gpu: bool = False
    gpu_index: int = -1

    @classmethod
    def of(cls, trainer: Trainer | None) -> Self:
        if trainer is None:
            return cls()
        device = trainer.strategy.root_device
        return cls(trainer.global_rank, trainer.world_size, device.type == "cuda", device.index or 0)

    def rows(self, size: int) -> slice:
        """This rank's rows of a global batch, in which each rank has `size` windows."""
        return slice(self.index * size, (self.index + 1) * size)

    def batch(self, arrays: Arrays) -> Batch:
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if self.on_gpu:
            with torch.cuda.device(self.gpu_index):  # a new thread would open a context on GPU 0
                tensors = {name: tensor.pin_memory() for name, tensor in tensors.items()}
        return Batch(**tensors)  # type: ignore[typeddict-item]


class Progress:
    """How far the loader has come, and where the optimiser step in progress began.

    A checkpoint holds no half-accumulated gradients, so it must hold the position at which its step began.
    """

    def __init__(self, sources: int) -> None:
        self.reset((Position(),) * sources)

    def reset(self, position: Positions) -> None:
        self.handed_out = self._step_start = position
        self._step: tuple[int, int] | None = None

    def advance(self, position: Positions, trainer: Trainer | None) -> None:
        """Record a batch as it is handed out."""
        self._step_start = self.at(trainer)
        self._step = (id(trainer), trainer.global_step) if trainer and trainer.training else None
        self.handed_out = position

    def at(self, trainer: Trainer | None) -> Positions:
        in_progress = trainer is not None and self._step == (id(trainer), trainer.global_step)
        return self._step_start if in_progress else self.handed_out


class TrainingData(Protocol):
    """What the training loader reads from its `Corpus`."""

    batch_size: int
    trainer: Trainer | None

    def training_windows(self) -> Windows: ...


class TrainLoader:
    """Endless batches from a `Corpus`'s position.

    It is not a `DataLoader`, so Lightning does not shard it again.
    """

    def __init__(self, corpus: TrainingData, progress: Progress, rank: Rank) -> None:
        self.corpus, self.progress, self.rank = corpus, progress, rank

    def __len__(self) -> int:
        """The micro-batches of the whole run. Lightning would read a loader of unknown length one batch ahead."""
        trainer = self.corpus.trainer
        if trainer is None or trainer.max_steps <= 0:
            return ENDLESS_BATCHES
        return trainer.max_steps * trainer.accumulate_grad_batches

    def state_dict(self) -> dict[str, Any]:
        return {}  # the corpus saves the position; without these methods, Lightning warns that nothing does

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...

    def __iter__(self) -> Iterator[Batch]:
        corpus, progress, rank = self.corpus, self.progress, self.rank
        while True:
            stop, size = Event(), corpus.batch_size
            first = progress.at(corpus.trainer)
            arrays = corpus.training_windows().batches(first, size * rank.count, rank.rows(size), stop)
            batches = ((rank.batch(fields), position) for fields, position in arrays)
            try:
                for batch, position in _prefetch(batches, stop) if rank.on_gpu else batches:
                    progress.advance(position, corpus.trainer)
                    yield batch
                    if progress.handed_out is not position or corpus.batch_size != size:
                        break  # a state was loaded or the batch size changed, as the Tuner does: start from there
            finally:
                stop.set()


class ScoringLoader:
    """Gives each window to one rank. All ranks get the same number of batches, padded with rows that score nothing."""

    def __init__(self, windows: ScoringWindows, batch_size: int, rank: Rank) -> None:
        require(len(windows), "The held-out text is too short to score: give more of it")
        self.windows, self.rank = windows, rank
        self.size = min(batch_size, -(-len(windows) // rank.count))  # a larger batch would only add padding

    def __len__(self) -> int:
        return -(-len(self.windows) // (self.size * self.rank.count))

    def __iter__(self) -> Iterator[Batch]:
        windows, total = iter(self.windows), self.size * self.rank.count
        while taken := list(islice(windows, total)):
            blank = {name: np.full_like(taken[0][name], value) for name, value in BLANK.items() if name in taken[0]}
            taken += [taken[0] | blank] * (total - len(taken))
            yield self.rank.batch(stack(taken[self.rank.rows(self.size)]))


def scored_share(corpus: LightningDataModule, split: Split) -> float:
    """The share of a split's batches that the trainer's `limit_val_batches` or `limit_test_batches` allows."""
    if corpus.trainer is None:
        return 1.0
    limit = corpus.trainer.limit_test_batches if split == "test" else corpus.trainer.limit_val_batches
    if isinstance(limit, float):
        return limit
    loader = corpus.test_dataloader() if split == "test" else corpus.val_dataloader()
    return min(1.0, limit / len(loader))


def _prefetch(items: Iterator, stop: Event) -> Iterator:
    """Make the next item of an endless iterator on a thread, while the current one is used."""
    following = start(next, items, stop=stop)
    while True:
        item = wait(following)
        following = start(next, items, stop=stop)
        yield item
