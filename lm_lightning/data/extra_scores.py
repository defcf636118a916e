"""Callbacks through which a corpus adds scores of its own to each validation, whatever the objective is."""

import math
from collections.abc import Callable
from typing import Protocol, cast

import lightning as L

from lm_lightning.data.loaders import ScoringLoader
from lm_lightning.metrics import TextMetrics, sum_device


class Model(Protocol):
    """What these callbacks need of a `LanguageModel`, which `data` does not import."""

    max_len: int | None
    results: dict[str, float]

    def report(self, metrics: dict[str, float]) -> None: ...


class ExtraScores(L.Callback):
    """Reports what `score` returns, together with the model's own scores."""

    def score(self, trainer: L.Trainer, model: L.LightningModule) -> dict[str, float]:
        raise NotImplementedError

    def join(self, trainer: L.Trainer) -> None:
        """Replace the trainer's callback of this class, if any. A data module has no `configure_callbacks`."""
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        callbacks[:] = [*(each for each in callbacks if type(each) is not type(self)), self]

    def on_validation_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Score before the validation batches, while a callback such as `WeightAveraging` has its weights in place."""
        self.scores = self.score(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not self.scores:
            return
        model = cast(Model, pl_module)
        if trainer.sanity_checking:
            model.results |= {f"before/{name}": value for name, value in self.scores.items()}
        elif trainer.state.fn == "fit":
            model.report(self.scores)
        else:  # `Trainer.validate` returns what went through `log`
            model.results |= self.scores
            pl_module.log_dict({name: float(value) for name, value in self.scores.items()})

    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end


class SetScores(ExtraScores):
    """Reports `val/NAME/bpb` and so on for each validation set of a corpus. The loss is that of the next token."""

    def __init__(self, corpus: L.LightningDataModule, make_loaders: Callable[[], dict[str, ScoringLoader]]) -> None:
        self.corpus, self.make_loaders = corpus, make_loaders
        self.loaders: dict[str, ScoringLoader] = {}

    def score(self, trainer: L.Trainer, model: L.LightningModule) -> dict[str, float]:
        is_quick_check = trainer.sanity_checking and trainer.num_sanity_val_steps != math.inf
        if trainer.testing or is_quick_check or trainer.datamodule is not self.corpus:  # type: ignore[attr-defined]
            return {}
        self.loaders = self.loaders or self.make_loaders()
        scores: dict[str, float] = {}
        for name, loader in self.loaders.items():
            metrics = TextMetrics().to(sum_device(model.device))
            for index, batch in enumerate(loader):
                batch = trainer.strategy.batch_to_device(batch)
                with trainer.precision_plugin.forward_context():
                    metrics.update(model.predict_step(batch, index), batch)
            scores |= {f"val/{name}/{key}": value for key, value in metrics.compute().items() if "/" not in key}
        return scores
