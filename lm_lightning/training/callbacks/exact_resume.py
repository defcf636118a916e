"""Make a resumed run identical to an unbroken one.

The corpus stores its own position, and the model its metric sums. Lightning gets three other things wrong:

- It does not save random states. Here each micro-batch is seeded from its place in the run, so none is needed.
- It restores its count of micro-batches, which is wrong after a save in the middle of a step, or with another
  accumulation. Here the count is computed from the step.
- It skips a validation that was due when the checkpoint was written. Here that validation is run.

Lightning has no hook for the last two, so `_loop_state` writes the `loops` entry of the loaded checkpoint.
tests/training/test_plain_trainer.py fails if a release of Lightning reads that entry differently.
"""

import os
import random
import warnings
from typing import Any

import lightning as L
import numpy as np
import torch

from lm_lightning.batch import is_one_epoch
from lm_lightning.storage import RUN
from lm_lightning.training.callbacks.loop_state import corpus_of, is_ending, validates_after


class ExactResume(L.Callback):
    """Resume exactly from any checkpoint of a `LanguageModel` and a `Corpus`, whichever callback wrote it."""

    def __init__(self) -> None:
        self.validated_step = -1
        self._owes_validation = False

    def on_train_batch_start(self, trainer: L.Trainer, model: L.LightningModule, batch: Any, batch_idx: int) -> None:
        corpus = corpus_of(trainer)
        run_seed = corpus.seed if corpus else int(os.environ.get("PL_GLOBAL_SEED", 0))
        place = (run_seed, trainer.global_rank, trainer.global_step, batch_idx % trainer.accumulate_grad_batches)
        seed = int(np.random.SeedSequence(place).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` visits every backend, which is slow
        if model.device.type != "cpu":
            torch.get_device_module(model.device).manual_seed(seed)

    def on_validation_epoch_end(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.validated_step = trainer.global_step

    def on_save_checkpoint(self, trainer: L.Trainer, model: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(RUN, {}).update(validated_step=self.validated_step, stopping=is_ending(trainer))

    def on_load_checkpoint(self, trainer: L.Trainer, model: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or not is_one_epoch(trainer):
            return
        step, saved = checkpoint["global_step"], checkpoint.get(RUN, {})
        self._step = step
        self.validated_step = saved.get("validated_step", step)
        is_due = step > 0 and validates_after(trainer, step)
        is_last = trainer.enable_validation and (saved.get("stopping", False) or 0 < trainer.max_steps <= step)
        self._owes_validation = (is_due or is_last) and self.validated_step != step
        checkpoint["loops"] = {"fit_loop": _loop_state(trainer, step, self._owes_validation)}
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")

    # Lightning starts by running the owed validation only if the run is not over and `val_check_batch` says that
    # one is due. These three hooks arrange that, and then put the trainer's settings back.

    def on_fit_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        if self._owes_validation:
            self._max_steps, self._should_stop = trainer.max_steps, trainer.should_stop
            if 0 < trainer.max_steps <= self._step:
                trainer.fit_loop.epoch_loop.max_steps = self._step + 1
            trainer.should_stop = False

    def on_train_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        if self._owes_validation:
            self._val_check_batch, trainer.val_check_batch = trainer.val_check_batch, 1

    def on_validation_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        if self._owes_validation:
            trainer.fit_loop.epoch_loop.max_steps = self._max_steps
            trainer.should_stop = self._should_stop
            trainer.val_check_batch = self._val_check_batch
            self._owes_validation = False


def _loop_state(trainer: L.Trainer, step: int, owes_validation: bool) -> dict[str, Any]:
    """The state of Lightning's loops just after `step`, with the one epoch about to start."""

    def progress(ready: int, started: int, processed: int) -> dict[str, Any]:
        counts = {"ready": ready, "started": started, "processed": processed, "completed": processed}
        return {"total": counts, "current": counts, "is_last_batch": False}

    batches = step * trainer.accumulate_grad_batches
    steps = {"total": {"ready": step, "completed": step}, "current": {"ready": step, "completed": step}}
    # Where a validation is due, Lightning makes one pass through the loop with no batch, and counts it as a step.
    empty_passes = int(owes_validation or validates_after(trainer, step))
    return {
        "epoch_progress": progress(1, 0, 0),
        "epoch_loop.state_dict": {"_batches_that_stepped": step - empty_passes},
        "epoch_loop.batch_progress": progress(batches, batches, batches),
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": {"step": steps, "zero_grad": steps}},
        "epoch_loop.val_loop.batch_progress": progress(1, 1, 0) if owes_validation else progress(0, 0, 0),
    }
