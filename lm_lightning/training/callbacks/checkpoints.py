"""When checkpoints are written, and how they are written safely."""

import logging
import math
import time
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from lm_lightning import storage
from lm_lightning.errors import UserError, require
from lm_lightning.models import LanguageModel
from lm_lightning.training.callbacks.loop_state import is_ending, step_has_ended, validates_after
from lm_lightning.training.loggers import run_loggers
from lm_lightning.training.ranks import failing_together, largest
from lm_lightning.training.run.folder import RunFolder

log = logging.getLogger(__name__)


def monitored(model: LanguageModel) -> str:
    """The name of the metric that chooses best.ckpt."""
    return model.objective.monitor or ("val/bpb" if "val/bpb" in model.results else "val/loss")


def is_better(model: LanguageModel, score: float, other: float | None) -> bool:
    """Compare two values of the monitored metric. A score that is not finite never wins, and any other beats None."""
    if other is None or not math.isfinite(score):
        return math.isfinite(score)
    return score > other if model.objective.higher_is_better else score < other


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames, and verifies checksums on loading.

    Lightning's own plugin writes through the system's temporary folder, so a kill can destroy the earlier file.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        storage.write_checkpoint(checkpoint, path)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return storage.read_checkpoint(path, mapped=False)


class Checkpoints(Checkpoint):
    """Keeps `last.ckpt`, `best.ckpt` and the newest numbered checkpoints in `run_dir`/checkpoints.

    It saves after each validation, at the end, and at the intervals given. A step is written once, under all its names.

    Args:
        run_dir: The run folder.
        every_steps: Save every this many optimiser steps.
        every_minutes: Save when this many minutes have passed since the last save.
        keep: How many numbered checkpoints to keep.
    """

    def __init__(
        self, run_dir: str | Path, every_steps: int | None = None, every_minutes: float | None = 10, keep: int = 2
    ) -> None:
        self.folder = RunFolder(run_dir)
        self.every_steps = every_steps
        self.every_minutes = every_minutes
        self.keep = keep
        self.saved_step = 0  # the step of last.ckpt
        self.best_step: int | None = None
        self.best_score = math.inf
        self._tokens_before: float | None = None  # how many a validation scored before this resume

    def setup(self, trainer: L.Trainer, model: LanguageModel, stage: str) -> None:
        self.model = model
        self._saved_at = time.monotonic()

    def on_train_batch_end(
        self, trainer: L.Trainer, model: LanguageModel, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step = trainer.global_step
        validation_follows = validates_after(trainer, step) or (trainer.should_stop and is_ending(trainer))
        if not step_has_ended(trainer, batch_idx) or validation_follows:
            return
        is_late = bool(self.every_minutes and time.monotonic() - self._saved_at > 60 * self.every_minutes)
        if largest(trainer, is_late)[0] or (self.every_steps and step % self.every_steps == 0):
            self.save(trainer)

    def on_validation_end(self, trainer: L.Trainer, model: LanguageModel) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        name = monitored(model)
        known = ", ".join(key for key in model.results if key.startswith("val/") and "/position/" not in key)
        require(name in model.results, f"the objective's monitor is {name}, and validation reports only {known}")
        self._forget_best_of_other_text(trainer, model.results.get("val/tokens"))
        is_best = is_better(model, model.results[name], None if self.best_step is None else self.best_score)
        if is_best:
            self.best_score, self.best_step = model.results[name], trainer.global_step
        self._write(trainer, is_best)

    def _forget_best_of_other_text(self, trainer: L.Trainer, tokens: float | None) -> None:
        """An upgrade or a limit on batches can change what a resumed run scores. Its scores then do not compare."""
        before, self._tokens_before = self._tokens_before, None
        if self.best_step is None or before in (None, tokens):
            return
        if trainer.is_global_zero:
            kept = self.folder.checkpoints / f"best-at-step-{self.best_step}.ckpt"
            storage.link(self.folder.best, kept)
            log.warning(f"Validation now scores other text, so best.ckpt starts afresh. The earlier one is {kept}.")
        self.best_step = None

    def on_train_epoch_end(self, trainer: L.Trainer, model: LanguageModel) -> None:
        self.save(trainer)

    def save(self, trainer: L.Trainer) -> None:
        """Save the current step, unless it is saved already. Call it on all ranks."""
        if trainer.global_step != self.saved_step:
            self._write(trainer, is_best=False)

    def _write(self, trainer: L.Trainer, is_best: bool) -> None:
        step, folder = trainer.global_step, self.folder
        # While steps are being skipped, the current weights may be the cause, so the earlier last.ckpt is kept.
        is_last = is_ending(trainer) or not self.model.totals.skipped_in_a_row
        paths = [folder.best] if is_best else []
        if is_last and self.keep:
            paths.append(folder.checkpoints / f"step-{step:07d}.ckpt")
        # Write last.ckpt last. If the process dies first, the run resumes from the previous one and rewrites the rest.
        if is_last:
            paths.append(folder.last)
        if not paths:
            return

        with failing_together(trainer):
            for logger in run_loggers(trainer):
                logger.sync()  # so that no row up to this step can be lost
        with failing_together(trainer):
            try:
                trainer.save_checkpoint(paths[0], weights_only=False)
            except (UserError, OSError):
                trainer.strategy.barrier()  # the other ranks are waiting at the barrier that ends `save_checkpoint`
                raise
            if trainer.is_global_zero:
                for path in paths[1:]:
                    storage.link(paths[0], path)
                folder.keep_newest(self.keep)
                for logger in run_loggers(trainer):
                    logger.log_checkpoint(paths[-1], step, best=is_best)
        if is_last:
            self.saved_step, self._saved_at = step, time.monotonic()

    def on_save_checkpoint(self, trainer: L.Trainer, model: LanguageModel, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(storage.RUN, {}).update(best_step=self.best_step, best_bpb=self.best_score)

    def on_load_checkpoint(self, trainer: L.Trainer, model: LanguageModel, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        self.saved_step = checkpoint["global_step"] if self.folder.last.exists() else 0
        saved = checkpoint.get(storage.RUN, {}) if self.folder.best.exists() else {}
        self.best_step, self.best_score = saved.get("best_step"), saved.get("best_bpb", math.inf)
        self._tokens_before = checkpoint[storage.KEY]["results"].get("val/tokens")
