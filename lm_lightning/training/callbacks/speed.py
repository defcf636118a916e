"""The training clock, the `perf/` metrics that come from it, and a budget in seconds."""

import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import lightning as L

from lm_lightning.batch import as_batch
from lm_lightning.models import LanguageModel
from lm_lightning.storage import RUN
from lm_lightning.training import hardware
from lm_lightning.training.callbacks.loop_state import corpus_of, is_logged, step_has_ended
from lm_lightning.training.ranks import largest

GUESSED_STEPS = 1000  # the length of a timed schedule, until a step has been timed


@dataclass
class Spent:
    seconds: float = 0.0
    waiting: float = 0.0  # the part of `seconds` that was spent waiting for data
    tokens: int = 0  # input tokens over all ranks, scored or not
    compiling: float = 0.0  # seconds, which are not part of `seconds`


class Speed(L.Callback):
    """Logs tokens per second, MFU and memory.

    The clock includes fetching and logging. It leaves out compiling, validating and saving.
    """

    def __init__(self) -> None:
        self.total = Spent()
        self._reported = Spent()
        self._mark: float | None = None  # when the clock was last read, or None while it is paused
        self._step_tokens = 0

    def on_fit_start(self, trainer: L.Trainer, model: LanguageModel) -> None:
        self.device = trainer.strategy.root_device
        corpus = corpus_of(trainer)
        self.flops_per_token = model.flops_per_token(corpus.seq_len if corpus else None)
        peak = hardware.peak_flops(hardware.device_name(self.device), trainer.precision)
        self.peak_flops = peak and peak * trainer.world_size

    def on_train_start(self, trainer: L.Trainer, model: LanguageModel) -> None:
        self._step_tokens = 0
        self._acceleration, self._compiled = model.acceleration, model.acceleration.seconds
        self._tick()

    def on_train_batch_start(self, trainer: L.Trainer, model: LanguageModel, batch: Any, batch_idx: int) -> None:
        self.total.waiting += self._tick()
        self._step_tokens += as_batch(batch)["inputs"].numel() * trainer.world_size

    def on_train_batch_end(
        self, trainer: L.Trainer, model: LanguageModel, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._tick()
        if step_has_ended(trainer, batch_idx):
            self.total.tokens += self._step_tokens
            self._step_tokens = 0
            if is_logged(trainer):
                model.report(self.metrics(since=self._reported))
                self._reported = replace(self.total)

    def on_validation_start(self, *_: Any, **__: Any) -> None:
        self._pause()

    def on_save_checkpoint(self, trainer: L.Trainer, model: LanguageModel, checkpoint: dict[str, Any]) -> None:
        self._pause()
        checkpoint.setdefault(RUN, {})["spent"] = asdict(self.total)

    def on_load_checkpoint(self, trainer: L.Trainer, model: LanguageModel, checkpoint: dict[str, Any]) -> None:
        self.total = Spent(**checkpoint.get(RUN, {}).get("spent", {}))
        self._reported = replace(self.total)

    def metrics(self, since: Spent | None = None) -> dict[str, float]:
        """The `perf/` metrics, by default over the whole run."""
        since = since or Spent()
        seconds = max(self.total.seconds - since.seconds, 1e-9)
        rate = (self.total.tokens - since.tokens) / seconds
        metrics = {
            "perf/tokens_per_s": rate,
            "perf/train_seconds": self.total.seconds,
            "perf/data_wait": (self.total.waiting - since.waiting) / seconds,
            "perf/flops": self.total.tokens * self.flops_per_token,
        }
        if self.total.compiling:
            metrics["perf/compile_seconds"] = self.total.compiling
        if self.peak_flops:
            metrics["perf/mfu"] = rate * self.flops_per_token / self.peak_flops
        if memory := hardware.peak_memory(self.device):
            metrics["perf/memory_gb"] = memory / 1e9
        return metrics

    def _tick(self) -> float:
        """Add the time since the last tick to the total, and return it. A paused clock restarts."""
        now = time.perf_counter()
        compiling = max(0.0, self._acceleration.seconds - self._compiled)
        self._compiled += compiling
        self.total.compiling += compiling
        elapsed = 0.0 if self._mark is None else now - self._mark - compiling
        self.total.seconds += elapsed
        self._mark = now
        return elapsed

    def _pause(self) -> None:
        if self._mark is not None:
            hardware.synchronize(self.device)  # the work that is still queued belongs to training
            self._tick()
            self._mark = None


class TimeBudget(L.Callback):
    """Train for `seconds` by the clock of the `Speed` callback, and fit the schedule to the steps that this allows."""

    def __init__(self, seconds: float, speed: Speed) -> None:
        self.seconds = seconds
        self.speed = speed
        self._first_step = 0

    def setup(self, trainer: L.Trainer, model: LanguageModel, stage: str) -> None:
        model.acceleration.budget_seconds = self.seconds
        self._plan(trainer, model, 0, spent=0, step_seconds=0)

    def on_load_checkpoint(self, trainer: L.Trainer, model: LanguageModel, checkpoint: dict[str, Any]) -> None:
        self._first_step = checkpoint["global_step"]

    def on_fit_start(self, trainer: L.Trainer, model: LanguageModel) -> None:
        if step := self._first_step:
            self._plan(trainer, model, step, self.speed.total.seconds, self.speed.total.seconds / step)

    def on_train_batch_end(
        self, trainer: L.Trainer, model: LanguageModel, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not step_has_ended(trainer, batch_idx):
            return
        (spent,) = largest(trainer, self.speed.total.seconds)
        timed_steps = trainer.global_step - self._first_step - 1  # the first step is slow, so it is left out
        if not timed_steps:
            self._warm_at = spent
        self._plan(trainer, model, trainer.global_step, spent, (spent - self._warm_at) / max(1, timed_steps))

    def _plan(self, trainer: L.Trainer, model: LanguageModel, step: int, spent: float, step_seconds: float) -> None:
        left = max(0, self.seconds - spent)
        guess = GUESSED_STEPS if left else 0
        to_come = round(left / step_seconds) if step_seconds else guess
        limit = trainer.max_steps if trainer.max_steps > 0 else step + to_come
        model.total_steps = min(limit, step + to_come)
        trainer.should_stop = trainer.should_stop or not to_come
