"""`fit --dry_run`: take a few real steps, and say what the whole run would cost."""

import time
from itertools import pairwise
from statistics import median
from typing import Any

import lightning as L
from tqdm import tqdm

from lm_lightning.models import LanguageModel
from lm_lightning.training import callbacks, console, hardware
from lm_lightning.training.callbacks.loop_state import callbacks_of, step_has_ended
from lm_lightning.training.fit import Run
from lm_lightning.training.ranks import largest

TIMED_STEPS = 5
TIMED_SECONDS = 20  # slow steps are timed fewer times


class TimeSteps(L.Callback):
    """Stop the run once a few steps after its warm-up have been timed."""

    def on_train_start(self, trainer: L.Trainer, model: LanguageModel) -> None:
        self.ends = [time.perf_counter()]

    def on_train_batch_end(
        self, trainer: L.Trainer, model: LanguageModel, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not step_has_ended(trainer, batch_idx):
            return
        hardware.synchronize(model.device)
        self.ends.append(time.perf_counter())
        self.compile_seconds = model.acceleration.seconds
        warm_up = 3 if self.compile_seconds else 1  # a compiled run checks its first three steps
        seconds = [end - start for start, end in pairwise(self.ends)]
        timed = seconds[warm_up:]
        self.seconds = timed or seconds[-1:]
        is_enough = len(timed) >= TIMED_STEPS or sum(timed) > TIMED_SECONDS
        trainer.should_stop = bool(largest(trainer, is_enough)[0])


def dry_run(run: Run) -> None:
    """Run with the whole budget, so that the model makes the same choices, but with no validation and no saving."""
    trainer, plan, timer = run.trainer, run.plan, TimeSteps()
    steps = plan.steps - (run.start.step if run.start else 0)
    plan.min_steps = 0
    run.prepare()
    run.model.acceleration.budget_seconds = run.settings.max_seconds
    trainer.limit_val_batches = 0
    callbacks_of(trainer)[:] = [timer]
    if trainer.is_global_zero:
        run.show_header("a dry run, which keeps nothing but the caches")
    if steps <= 0:
        return console.show(Time="none, as the checkpoint has used the whole budget")
    run.train(callbacks.OutOfMemoryRetry())
    if not trainer.is_global_zero:
        return

    step, device = median(timer.seconds), trainer.strategy.root_device
    rate = plan.step_tokens / step
    speed = f"{step:.3g} s a step, {console.short(rate)} tokens/s"
    if peak := hardware.peak_flops(hardware.device_name(device), trainer.precision):
        speed += f", MFU {rate * run.model.flops_per_token() / (peak * trainer.world_size):.0%}"
    console.show(Speed=f"{speed} (the median of {len(timer.seconds)} steps)")
    if memory := hardware.peak_memory(device):
        total = f" of {hardware.gpu_memory(device) / 1e9:.0f}" if device.type == "cuda" else ""
        console.show(Memory=f"{memory / 1e9:.1f}{total} GB at the peak, in micro-batches of {run.corpus.batch_size}")
    seconds = min(steps * step, run.settings.max_seconds or float("inf"))
    compiling = f", after {tqdm.format_interval(timer.compile_seconds)} of compiling" if timer.compile_seconds else ""
    console.show(
        Time=f"about {tqdm.format_interval(seconds)} for {seconds / step:,.0f} steps{compiling}, without validation"
    )
