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
BAR = "{percentage:3.0f}% {bar} step {n_fmt}/{total_fmt}{postfix}, {remaining} left"


class Progress(ProgressBar):
    """Counts optimiser steps. It draws a bar on a terminal, and prints an occasional line to a log file."""

    def __init__(self) -> None:
        super().__init__()
        self.enabled = True
        self.is_terminal = sys.stderr.isatty()
        self._training: tqdm | None = None
        self._scoring: tqdm | None = None
        self._printed_at: dict[str, float] = {}  # for each kind of line

    def enable(self) -> None:
        self.enabled = True

    def disable(self) -> None:
        """Lightning calls this on every rank but the first."""
        self.enabled = False

    def on_train_start(self, trainer: L.Trainer, model: LanguageModel) -> None:
        self._first_step = trainer.global_step
        self._started_at = time.monotonic()
        self._printed_at["training"] = self._started_at - LINE_SECONDS / 2
        self._training = self._bar(initial=trainer.global_step, total=trainer.max_steps, bar_format=BAR)

    def on_train_batch_end(self, trainer: L.Trainer, model: LanguageModel, *_: Any) -> None:
        if not self.enabled or self._training is None or trainer.global_step == self._first_step:
            return
        results, step, total = model.results, trainer.global_step, model.total_steps or trainer.max_steps
        status = []
        if results.keys() >= {"train/loss", "lr", "perf/tokens_per_s"}:
            speed = short(results["perf/tokens_per_s"])
            status = [f"loss {score_text(results['train/loss'], 3)}, lr {results['lr']:.2e}, {speed} tokens/s"]
        if self.is_terminal:
            self._training.total = total
            self._training.set_postfix_str("".join(status), refresh=False)
            self._training.update(step - self._training.n)
        elif self._is_time_to_print("training"):
            spent = time.monotonic() - self._started_at - model.acceleration.seconds
            left = (total - step) * spent / (step - self._first_step)
            print(", ".join([f"step {step}/{total}", *status, f"{tqdm.format_interval(left)} left"]), flush=True)

    def on_validation_start(self, trainer: L.Trainer, model: LanguageModel) -> None:
        batches = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        self._scoring = self._bar(desc="scoring", total=sum(batches), unit="batch")
        self._printed_at["scoring"] = time.monotonic()

    def on_validation_batch_end(
        self, trainer: L.Trainer, model: LanguageModel, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        assert self._scoring is not None
        self._scoring.update()
        if self.enabled and not self.is_terminal and self._is_time_to_print("scoring"):
            print(f"scoring, batch {batch_idx + 1}/{self._scoring.total}", flush=True)

    def on_validation_end(self, trainer: L.Trainer, model: LanguageModel) -> None:
        assert self._scoring is not None
        self._scoring.close()
        scores = describe_scores(model.results, "before/val" if trainer.sanity_checking else "val")
        if self.enabled and trainer.state.fn == "fit" and scores:
            tqdm.write(f"step {trainer.global_step}: validation {scores}")
            sys.stdout.flush()

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        for bar in (self._scoring, self._training):
            if bar is not None:
                bar.close()

    on_exception = on_train_end

    def _bar(self, **options: Any) -> tqdm:
        return tqdm(disable=not (self.enabled and self.is_terminal), leave=False, dynamic_ncols=True, **options)

    def _is_time_to_print(self, kind: str) -> bool:
        is_time = time.monotonic() - self._printed_at[kind] > LINE_SECONDS
        if is_time:
            self._printed_at[kind] = time.monotonic()
        return is_time
