"""The training loader, and the record of how far it has come."""

from collections.abc import Iterator
from threading import Event
from typing import Any

from lightning.pytorch import Trainer

from lm_lightning.batch import ENDLESS_BATCHES, Batch
from lm_lightning.data.background import start, wait
from lm_lightning.data.rank import Rank
from lm_lightning.data.sampling.order import Position
from lm_lightning.data.sampling.windows import Positions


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


class TrainLoader:
    """Endless batches from a `Corpus`'s position.

    It is not a `DataLoader`, so Lightning does not shard it again.
    """

    def __init__(self, corpus: Any, rank: Rank) -> None:
        self.corpus, self.rank = corpus, rank

    def __len__(self) -> int:
        """The micro-batches of the whole run. Lightning would read a loader of unknown length one batch ahead."""
        trainer = self.corpus.trainer
        is_bounded = trainer is not None and trainer.max_steps > 0
        return trainer.max_steps * trainer.accumulate_grad_batches if is_bounded else ENDLESS_BATCHES

    def state_dict(self) -> dict[str, Any]:
        return {}  # the corpus saves the position; without these methods, Lightning warns that nothing does

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...

    def __iter__(self) -> Iterator[Batch]:
        corpus, rank = self.corpus, self.rank
        while True:
            stop, size = Event(), corpus.batch_size
            arrays = corpus.training_windows().batches(corpus.position, size * rank.count, rank.rows(size), stop)
            batches = ((rank.batch(fields), position) for fields, position in arrays)
            try:
                for batch, position in _prefetch(batches, stop) if rank.on_gpu else batches:
                    corpus.progress.advance(position, corpus.trainer)
                    yield batch
                    if corpus.progress.handed_out is not position or corpus.batch_size != size:
                        break  # a state was loaded or the batch size changed, as the Tuner does: start from there
            finally:
                stop.set()


def _prefetch(items: Iterator, stop: Event) -> Iterator:
    """Make the next item of an endless iterator on a thread, while the current one is used."""
    following = start(next, items, stop=stop)
    while True:
        item = wait(following)
        following = start(next, items, stop=stop)
        yield item
