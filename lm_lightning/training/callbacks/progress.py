"""The progress display of the command line."""

import sys
import time
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from lm_lightning.models import LanguageModel
from lm_lightning.training.console import describe_scores, score_text, short

LINE_SECONDS = 20  # between progress lines in a log file
BAR: dict[str, Any] = {"bar_format": "{percentage:3.0f}% {bar} {desc}", "leave": False, "dynamic_ncols": True}


class Progress(ProgressBar):
    """Counts optimiser steps. It draws a bar on a terminal, and prints an occasional line to a log file."""

    def __init__(self) -> None:
        super().__init__()
        self.enabled = True
        self._bar: tqdm | None = None
        self._printed_at = time.monotonic()

    def enable(self) -> None:
        self.enabled = True

    def disable(self) -> None:
        """Lightning calls this on every rank but the first."""
        self.enabled = False

    def on_train_start(self, trainer: L.Trainer, model: LanguageModel) -> None:
        self._first_step, self._started_at = trainer.global_step, time.monotonic()
        self._printed_at = self._started_at - LINE_SECONDS / 2

    def on_train_batch_end(self, trainer: L.Trainer, model: LanguageModel, *_: Any) -> None:
        results, step, total = model.results, trainer.global_step, model.total_steps or trainer.max_steps
        if step == self._first_step:
            return
        status = f"step {step}/{total}"
        if results.keys() >= {"train/loss", "lr", "perf/tokens_per_s"}:
            status += f", loss {score_text(results['train/loss'], 3)}, lr {results['lr']:.2e}"
            status += f", {short(results['perf/tokens_per_s'])} tokens/s"
        spent = time.monotonic() - self._started_at - model.acceleration.seconds
        left = (total - step) * spent / (step - self._first_step)
        self._show(step, total, f"{status}, {tqdm.format_interval(left)} left")

    def on_validation_batch_end(
        self, trainer: L.Trainer, model: L.LightningModule, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        total = int(sum(trainer.num_test_batches if trainer.testing else trainer.num_val_batches))
        self._show(batch_idx + 1, total, f"scoring, batch {batch_idx + 1}/{total}")

    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]

    def on_validation_end(self, trainer: L.Trainer, model: LanguageModel) -> None:
        self._close()
        scores = describe_scores(model.results, "before/val" if trainer.sanity_checking else "val")
        if self.enabled and trainer.state.fn == "fit" and scores:
            print(f"step {trainer.global_step}: validation {scores}", flush=True)

    def _show(self, done: int, total: int, status: str) -> None:
        if self.enabled and sys.stderr.isatty():
            if self._bar is None:
                self._bar = tqdm(desc=status, total=total, initial=done, miniters=0, **BAR)
            self._bar.n, self._bar.total, self._bar.desc = done, total, status
            self._bar.update(0)  # redraws, unless it has just done so
        elif self.enabled and time.monotonic() - self._printed_at > LINE_SECONDS:
            self._printed_at = time.monotonic()
            print(status, flush=True)

    def _close(self, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    on_validation_start = on_test_end = on_train_end = on_exception = _close
