"""When a run ends, and what happens at its end."""

import logging
import math
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping, Timer

from lm_lightning.training.callbacks.loop_state import step_has_ended
from lm_lightning.training.callbacks.speed import Speed
from lm_lightning.training.ranks import Ranks

log = logging.getLogger(__name__)

GUESSED_STEPS = 1000  # the length of a timed schedule, until a step has been timed


class ClosingValidation(L.Callback):
    """Validate after the last step. Lightning does that when a callback stops the run, but not at `max_steps`."""

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True


class TimeBudget(L.Callback):
    """Train for `seconds` by the clock of the `Speed` callback, and fit the schedule to the steps that this allows."""

    def __init__(self, seconds: float, speed: Speed) -> None:
        self.seconds = seconds
        self.speed = speed
        self._first_step = 0

    def setup(self, trainer: L.Trainer, model: Any, stage: str) -> None:
        self.ranks = Ranks(trainer)
        model.acceleration.budget_seconds = self.seconds
        self._plan(trainer, 0, spent=0, step_seconds=0)

    def on_load_checkpoint(self, trainer: L.Trainer, model: Any, checkpoint: dict[str, Any]) -> None:
        self._first_step = checkpoint["global_step"]

    def on_fit_start(self, trainer: L.Trainer, model: Any) -> None:
        if step := self._first_step:
            self._plan(trainer, step, self.speed.total.seconds, self.speed.total.seconds / step)

    def on_train_batch_end(self, trainer: L.Trainer, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not step_has_ended(trainer, batch_idx):
            return
        (spent,) = self.ranks.largest(self.speed.total.seconds)
        timed_steps = trainer.global_step - self._first_step - 1  # the first step is slow, so it is left out
        if not timed_steps:
            self._warm_at = spent
        self._plan(trainer, trainer.global_step, spent, (spent - self._warm_at) / max(1, timed_steps))

    def _plan(self, trainer: Any, step: int, spent: float, step_seconds: float) -> None:
        left = max(0, self.seconds - spent)
        to_come = round(left / step_seconds) if step_seconds else GUESSED_STEPS * bool(left)
        limit = trainer.max_steps if trainer.max_steps > 0 else step + to_come
        trainer.lightning_module.total_steps = min(limit, step + to_come)
        trainer.should_stop = trainer.should_stop or not to_come


class AnnounceRateChange(L.Callback):
    """Say so when a resumed run leaves the learning rate that it had planned, as it does under another budget."""

    def __init__(self) -> None:
        self.planned: float | None = None

    def on_load_checkpoint(self, trainer: L.Trainer, model: Any, checkpoint: dict[str, Any]) -> None:
        self.planned = checkpoint["optimizer_states"][0]["param_groups"][0]["lr"]

    def on_train_start(self, trainer: L.Trainer, model: Any) -> None:
        optimizer, last_lr = trainer.optimizers[0], model.totals.latest.get("lr")
        if self.planned is None or last_lr is None or not trainer.is_global_zero:
            return
        if not math.isclose(self.planned, optimizer.param_groups[0]["lr"], rel_tol=0.1):
            log.warning(
                f"The schedule follows the new budget and options, so the learning rate goes from {last_lr:.2e} to "
                f"{model.current_lr(optimizer):.2e}. A branch can choose another --model.optim.lr."
            )


class StepTimer(Timer):
    """Lightning's `max_time`, checked only at the end of an optimiser step, so that no micro-batch is wasted."""

    def on_fit_start(self, trainer: L.Trainer, *args: Any, **kwargs: Any) -> None:
        if self.time_elapsed():  # a resumed run may have used its time; a fresh one takes at least a step
            super().on_fit_start(trainer, *args, **kwargs)

    def on_train_batch_end(self, trainer: L.Trainer, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if step_has_ended(trainer, batch_idx):
            super().on_train_batch_end(trainer, model, outputs, batch, batch_idx)


class StayStopped(L.Callback):
    """Keep a run stopped that `EarlyStopping` has stopped. Lightning would train on until the next validation."""

    def on_fit_start(self, trainer: L.Trainer, model: Any) -> None:
        trainer.should_stop = trainer.should_stop or bool(early_stop_reason(trainer))


def early_stop_reason(trainer: Any) -> str | None:
    """Why an `EarlyStopping` callback has stopped the run, if one has."""
    for callback in trainer.callbacks:
        if isinstance(callback, EarlyStopping) and callback.stopping_reason_message:
            return callback.stopping_reason_message.removesuffix(" Signaling Trainer to stop.")
    return None
