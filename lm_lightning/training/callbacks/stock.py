"""Small corrections to Lightning's stock loop and callbacks."""

from typing import Any

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping, Timer, WeightAveraging

from lm_lightning.training.callbacks.loop_state import callbacks_of, step_has_ended


class ClosingValidation(L.Callback):
    """Validate after the last step. Lightning does that when a callback stops the run, but not at `max_steps`."""

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True


class StepTimer(Timer):
    """Lightning's `max_time`, checked only at the end of an optimiser step, so that no micro-batch is wasted."""

    def on_fit_start(self, trainer: L.Trainer, *args: Any, **kwargs: Any) -> None:
        if self.time_elapsed():  # a resumed run may have used its time; a fresh one takes at least a step
            super().on_fit_start(trainer, *args, **kwargs)

    def on_train_batch_end(
        self, trainer: L.Trainer, model: L.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if step_has_ended(trainer, batch_idx):
            super().on_train_batch_end(trainer, model, outputs, batch, batch_idx)


class StayStopped(L.Callback):
    """Keep a run stopped that `EarlyStopping` has stopped. Lightning would train on until the next validation."""

    def on_fit_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        trainer.should_stop = trainer.should_stop or bool(early_stop_reason(trainer))


class KeepFrozenWeights(L.Callback):
    """Before each validation, reset the frozen weights in the copy that `WeightAveraging` holds.

    That callback averages every parameter, and rounding makes the average of a constant drift. A checkpoint holds the
    frozen weights only once, so a drifted copy would score differently from the checkpoint.
    """

    def on_validation_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        for callback in callbacks_of(trainer):
            # Lightning has no public name for the averaged copy.
            if isinstance(callback, WeightAveraging) and callback._average_model is not None:
                for averaged, own in zip(callback._average_model.parameters(), model.parameters(), strict=True):
                    if not own.requires_grad:
                        averaged.data.copy_(own.data)


def early_stop_reason(trainer: L.Trainer) -> str | None:
    """Why an `EarlyStopping` callback has stopped the run, if one has."""
    for callback in callbacks_of(trainer):
        if isinstance(callback, EarlyStopping) and callback.stopping_reason_message:
            return callback.stopping_reason_message.removesuffix(" Signaling Trainer to stop.")
    return None
