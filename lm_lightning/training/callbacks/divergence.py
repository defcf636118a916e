"""End a run with an error when it has diverged."""

import math
from typing import Any

import lightning as L

from lm_lightning.storage import RUN
from lm_lightning.training.callbacks.loop_state import is_ending, step_has_ended
from lm_lightning.training.ranks import SharedError

ADVICE = "Try a lower --model.optim.lr or --trainer.precision 32-true in a new --run_dir"


class Diverged(SharedError):
    """The model's numbers mean nothing."""


class StopOnDivergence(L.Callback):
    """Raise `Diverged` after `max_skipped_steps` skipped steps in a row, or at the end of a run that was ruined.

    A run is ruined if most of its steps were skipped, if its validation loss is not finite, or if its last training
    loss is more than twice both its first loss and the loss of a uniform guess.
    """

    def __init__(self, max_skipped_steps: int = 50) -> None:
        self.max_skipped_steps = max_skipped_steps
        self.first_loss: float | None = None

    def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step <= 1 and self.first_loss is None:
            loss = float(outputs["loss"]) * trainer.accumulate_grad_batches
            self.first_loss = trainer.strategy.broadcast(loss)
        # Reading the count waits for the device, so it is read only where logging has waited already.
        is_logged = trainer.global_step % (trainer.log_every_n_steps or 10) == 0 or is_ending(trainer)
        if not (is_logged and step_has_ended(trainer, batch_idx)):
            return
        if (streak := int(model.totals.skipped_in_a_row)) >= self.max_skipped_steps:
            raise Diverged(f"the gradient was not finite for {streak} steps in a row, up to step {trainer.global_step}")

    def on_fit_end(self, trainer: L.Trainer, model: Any) -> None:
        skipped, steps = int(model.totals.skipped), trainer.global_step
        if skipped > steps / 2:
            raise Diverged(f"the run diverged: the gradient was not finite in {skipped} of its {steps} steps")
        if not math.isfinite(loss := model.results.get("val/loss", 0)):
            raise Diverged(f"the run diverged: its validation loss is {loss}")
        uniform = math.log(model.vocab_size)
        if (loss := model.results.get("train/loss", 0)) > 2 * max(uniform, self.first_loss or 0):
            raise Diverged(f"the run diverged: its training loss is {loss:.3g}, and a uniform guess has {uniform:.3g}")

    def on_save_checkpoint(self, trainer: L.Trainer, model: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(RUN, {})["first_loss"] = self.first_loss

    def on_load_checkpoint(self, trainer: L.Trainer, model: Any, checkpoint: dict[str, Any]) -> None:
        self.first_loss = checkpoint.get(RUN, {}).get("first_loss")
