"""What happens between two optimiser steps: validating, saving and stopping."""

import logging
import math
import random
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import lightning as L
import numpy as np

from lm_lightning.data import Corpus
from lm_lightning.errors import UserError, require
from lm_lightning.models import LanguageModel
from lm_lightning.training import hardware, internals
from lm_lightning.training.folder import RunFolder
from lm_lightning.training.loggers import run_loggers
from lm_lightning.training.plan import Plan
from lm_lightning.training.ranks import Followed, Ranks
from lm_lightning.training.resume import RUN
from lm_lightning.training.settings import RunSettings
from lm_lightning.training.signals import Stopped, StopRequest
from lm_lightning.training.speed import Speed

log = logging.getLogger(__name__)


@dataclass
class RunState:
    """What a checkpoint holds about the run itself."""

    config: dict[str, Any]
    lineage: str  # shared by all checkpoints that descend from one fresh start
    named: str | None = None
    global_batch: int = 0
    validated_step: int = -1
    best_step: int | None = None
    best_bpb: float = math.inf
    spent: dict[str, float] = field(default_factory=dict)


class Conductor(L.Callback):
    """Every checkpoint is written at a step boundary, where the weights and the data position are the whole state.

    Random numbers need no saving, because each micro-batch is seeded from its place in the run.
    """

    def __init__(
        self,
        model: LanguageModel,
        corpus: Corpus,
        folder: RunFolder,
        settings: RunSettings,
        plan: Plan,
        state: RunState,
    ) -> None:
        self.model, self.corpus, self.folder = model, corpus, folder
        self.settings, self.plan, self.run = settings, plan, state
        self.stop = StopRequest()
        self.saved_step, self.saved_on_fault = 0, False
        self._phase = "starting"  # then fetching, computing, updating and closing, in a circle

    def on_load_checkpoint(self, trainer: L.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        internals.restart_loop(trainer, checkpoint)

    def on_save_checkpoint(self, trainer: L.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[RUN] = asdict(self.run) | {"spent": asdict(self.speed.total)}
        checkpoint[type(self.corpus).__qualname__] = self._position  # the corpus may be part-way into the next step

    def on_train_start(self, trainer: L.Trainer, _: Any) -> None:
        self.trainer, self.ranks, self.device = trainer, Ranks(trainer), trainer.strategy.root_device
        self.saved_step = self._first_step = step = trainer.global_step
        require(
            self.ranks.largest(step, -step) == [step, -step],
            f"the ranks found different checkpoints in {self.folder.path}: all nodes must share the run folder",
        )
        peak = hardware.peak_flops(hardware.device_name(self.device), trainer.precision)
        flops = self.model.flops_per_token(self.plan.seq_len)
        self.speed = Speed(self.device, flops, peak and peak * trainer.world_size, self.run.spent)
        self._position, self._saved_at = self.corpus.state_dict(), time.monotonic()
        self.model.total_steps = self.plan.steps
        if self.settings.max_seconds:
            self._follow_clock(self.speed.total.seconds, self.speed.total.seconds / step if step else 0)
        self.stop.listen()
        over = self._over() or trainer.should_stop
        if step and self.run.validated_step != step and (over or self._due(self.plan.val_every)):
            self._validate_and_save()  # the last run was stopped before it could
        trainer.should_stop = over
        self._begin_step()

    def on_train_batch_start(self, trainer: L.Trainer, _: Any, batch: Any, index: int) -> None:
        self.speed.tick(waiting=True)
        self._phase = "closing"
        if self.ranks.largest(False)[0]:  # pairs with the call in `on_exception`
            self._save()
            raise Followed
        self._phase = "computing"
        place = (self.corpus.seed, trainer.global_rank, trainer.global_step, index % self.plan.accumulation)
        seed = int(np.random.SeedSequence(place).generate_state(1)[0])
        hardware.seed_device(self.device, seed)
        random.seed(seed)
        np.random.seed(seed)

    def on_before_optimizer_step(self, *_: Any) -> None:
        self._phase = "updating"

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        if self._phase == "updating":
            self._phase = "closing"
            self._end_step()
        self.speed.tick()
        self._phase = "fetching"

    def on_validation_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if not trainer.sanity_checking:  # a pre-empted job has no time to finish a long validation
            self._stop_on(self.ranks.largest(self.stop.signum)[0])

    def on_train_end(self, trainer: L.Trainer, _: Any) -> None:
        self._phase = "closing"
        if self.run.validated_step != trainer.global_step:  # another callback ended the run
            self._validate_and_save()
        self.stop.close()

    def on_exception(self, trainer: L.Trainer, _: Any, error: BaseException) -> None:
        try:
            if self._phase == "fetching" and isinstance(error, UserError):
                self.ranks.largest(True)
                self._save()
                self.saved_on_fault = True
            elif self._phase == "computing" and trainer.world_size == 1 and hardware.is_out_of_memory(error):
                self._save()
        finally:
            self.stop.close()

    def _begin_step(self) -> None:
        self.speed.resume()
        self._phase = "fetching"

    def _end_step(self) -> None:
        settings, trainer = self.settings, self.trainer
        self._position = self.corpus.state_dict()
        self.speed.tick(tokens=self.plan.step_tokens)
        late = bool(settings.save_minutes and time.monotonic() - self._saved_at > 60 * settings.save_minutes)
        signum, save, seconds = self.ranks.largest(self.stop.signum, late, self.speed.total.seconds)
        if settings.max_seconds:
            if trainer.global_step == self._first_step + 1:  # the first step may include compiling
                self._warm_at = seconds
            done = trainer.global_step - self._first_step - 1
            self._follow_clock(seconds, (seconds - self._warm_at) / done if done else 0)
        over = self._over() or trainer.should_stop
        if over or self._due(trainer.log_every_n_steps):  # type: ignore[attr-defined]
            self.model.report_training(trainer.global_step)
            self.model.report(self.speed.recent())
        if over or self._due(trainer.log_every_n_steps or 10):  # type: ignore[attr-defined]
            self._stop_if_diverged()

        validate = over or self._due(self.plan.val_every)
        if signum or validate or save or self._due(settings.save_every):
            self.speed.pause()
            self._stop_on(signum)
            trainer.should_stop = over
            self._validate_and_save() if validate else self._save()
            self._begin_step()

    def _follow_clock(self, seconds: float, step_seconds: float) -> None:
        """Under a budget of seconds, the schedule's length is the number of steps that will fit."""
        left = (self.settings.max_seconds or 0) - seconds
        to_come = 0 if left <= 0 else round(left / step_seconds) if step_seconds else 1000
        self.model.total_steps = min(self.plan.steps, self.trainer.global_step + to_come)

    def _due(self, every: int | None) -> bool:
        return bool(every and self.trainer.global_step % every == 0)

    def _over(self) -> bool:
        return self.trainer.global_step >= (self.model.total_steps or 0)

    def _stop_on(self, signum: float) -> None:
        if signum:
            self._save()
            raise Stopped(int(signum))

    def _stop_if_diverged(self) -> None:
        streak = int(self.model.totals.skipped_in_a_row)
        kept = (
            f"{self.folder.last} is from step {self.saved_step}, before them"
            if self.saved_step
            else "Nothing was saved"
        )
        require(
            streak < self.settings.max_skipped_steps,
            f"the gradient was not finite for {streak} steps in a row, up to step {self.trainer.global_step}. {kept}.\n"
            "Try a lower --model.optim.lr or --trainer.precision 32-true in a new --run_dir",
        )

    def _validate_and_save(self) -> None:
        step, best = self.trainer.global_step, False
        if self.trainer.enable_validation:
            internals.validate_now(self.trainer)
            if best := self.model.results["val/bpb"] < self.run.best_bpb:
                self.run.best_bpb, self.run.best_step = self.model.results["val/bpb"], step
        self.run.validated_step = step
        self._save(best=best, again=True)

    def _save(self, *, best: bool = False, again: bool = False) -> None:
        step = self.trainer.global_step
        if step == self.saved_step and not again:
            return
        # While steps are being skipped, these weights may be the cause, so the checkpoint before them stays.
        last = self._over() or self.trainer.should_stop or not self.model.totals.skipped_in_a_row
        if not (last or best):
            return
        checkpoint = internals.dump_checkpoint(self.trainer)

        def write() -> None:
            for logger in run_loggers(self.trainer):  # so that no row up to this step can be lost
                logger.save()
            self.folder.save(checkpoint, best=best, last=last, keep=self.settings.keep_checkpoints)
            for logger in run_loggers(self.trainer):
                logger.log_checkpoint(self.folder.last if last else self.folder.best, step, best=best)

        self.ranks.on_first(write)
        if last:
            self.saved_step, self._saved_at = step, time.monotonic()

    def results(self) -> dict[str, Any]:
        """For result.json."""
        results = {key: value for key, value in self.model.results.items() if "/position/" not in key}
        results |= self.speed.overall() | {"step": self.trainer.global_step}
        if self.run.best_step is not None:
            results |= {"best/val/bpb": self.run.best_bpb, "best/step": self.run.best_step}
        return results | {f"parameters/{name}": n for name, n in self.model.parameter_counts().items()}
