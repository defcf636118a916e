"""End a run with an error when it has diverged."""

import math
from typing import Any

import lightning as L

from lm_lightning.models import LanguageModel
from lm_lightning.storage import RUN
from lm_lightning.training.callbacks.loop_state import is_logged, step_has_ended
from lm_lightning.training.culprit import find_culprit
from lm_lightning.training.ranks import SharedError


class Diverged(SharedError):
    """Training has diverged, so the run has no result. `culprit` is a sentence about the layer, or is empty."""

    def __init__(self, reason: str, culprit: str = "") -> None:
        super().__init__(f"{reason}. {culprit}" if culprit else reason)
        self.reason, self.culprit = reason, culprit


class StopOnDivergence(L.Callback):
    """Raise `Diverged` when the gradient stays not finite, when the loss stays blown up, or at the end of a ruined run.

    A loss has blown up if it is more than twice both the run's first loss and the loss of a uniform guess. A run is
    ruined if most of its steps were skipped, if its validation loss is not finite, or if its last loss has blown up.
    The error names the first layer that goes wrong when the last step is repeated.

    Args:
        max_skipped_steps: How many steps in a row may be skipped.
        max_diverged_steps: For how many steps the logged loss may stay blown up. A shorter spike passes.
    """

    def __init__(self, max_skipped_steps: int = 50, max_diverged_steps: int = 30) -> None:
        self.max_skipped_steps = max_skipped_steps
        self.max_diverged_steps = max_diverged_steps
        self.first_loss: float | None = None
        self.blown_up_at: int | None = None  # the first logged step of the spike in progress
        self._batches: list[Any] = []  # of the latest step
        self._ruin: Diverged | None = None

    def on_train_batch_start(self, trainer: L.Trainer, model: LanguageModel, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._batches = []
        self._batches.append(batch)

    def on_train_batch_end(
        self, trainer: L.Trainer, model: LanguageModel, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step = trainer.global_step
        if step <= 1 and self.first_loss is None:
            loss = float(outputs["loss"]) * trainer.accumulate_grad_batches
            self.first_loss = trainer.strategy.broadcast(loss)
        # Reading the count waits for the device, so it is read only where logging has waited already.
        if not (step_has_ended(trainer, batch_idx) and is_logged(trainer, if_never=10)):
            return
        streak = int(model.totals.skipped_in_a_row)
        if streak >= self.max_skipped_steps:
            raise self._error(model, f"the gradient was not finite for {streak} steps in a row, up to step {step}")
        self.blown_up_at = (self.blown_up_at or step) if self._has_blown_up(model) else None
        if self.blown_up_at and step - self.blown_up_at >= self.max_diverged_steps:
            when = f"by step {self.blown_up_at:,}: at step {step:,}"
            raise self._error(model, f"the run diverged {when}, {_describe_loss(model)}")

    def on_train_end(self, trainer: L.Trainer, model: LanguageModel) -> None:
        """Look for the layer now, because Lightning moves the model off its device before `on_fit_end`."""
        reason = self._why_ruined(model)
        self._ruin = self._error(model, reason) if reason else None
        self._batches = []

    def on_fit_end(self, trainer: L.Trainer, model: LanguageModel) -> None:
        if reason := self._why_ruined(model):
            raise self._ruin or Diverged(reason)  # a run that had ended already gets no `on_train_end`

    def _why_ruined(self, model: LanguageModel) -> str | None:
        skipped, steps = int(model.totals.skipped), model.global_step
        if skipped > steps / 2:
            return f"the run diverged: the gradient was not finite in {skipped} of its {steps} steps"
        if not math.isfinite(model.results.get("val/loss", 0)):
            return f"the run diverged: its validation loss is {model.results['val/loss']}"
        return f"the run diverged: {_describe_loss(model)}" if self._has_blown_up(model) else None

    def _error(self, model: LanguageModel, reason: str) -> Diverged:
        return Diverged(reason, find_culprit(model, self._batches, has_blown_up=self._has_blown_up(model)))

    def _has_blown_up(self, model: LanguageModel) -> bool:
        return model.results.get("train/loss", 0) > 2 * max(math.log(model.vocab_size), self.first_loss or 0)

    def on_save_checkpoint(self, trainer: L.Trainer, model: LanguageModel, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(RUN, {}).update(first_loss=self.first_loss, blown_up_at=self.blown_up_at)

    def on_load_checkpoint(self, trainer: L.Trainer, model: LanguageModel, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(RUN, {})
        self.first_loss, self.blown_up_at = saved.get("first_loss"), saved.get("blown_up_at")


def _describe_loss(model: LanguageModel) -> str:
    loss, uniform = model.results["train/loss"], math.log(model.vocab_size)
    return f"its training loss is {loss:.3g}, and a uniform guess has {uniform:.3g}"
