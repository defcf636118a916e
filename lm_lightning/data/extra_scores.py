"""The callback through which a corpus adds scores of its own to each validation, whatever the objective is."""

from typing import cast

import lightning as L

from lm_lightning.batch import Model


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
