"""The run's own options, and the plan that converts a budget and a batch size in any unit to optimiser steps."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import lightning as L

from lm_lightning.data import Corpus
from lm_lightning.errors import UserError, require, require_positive

log = logging.getLogger(__name__)

BUDGETS = {"trainer.max_steps": -1, "trainer.max_epochs": None, "max_tokens": None, "max_seconds": None}  # name: unset
ENDLESS = 2**31  # the steps of a run that only the clock ends
TIMED_STEPS = 100  # for such a run, a fractional `val_every` is a share of this many steps

# Lightning counts these options in epochs or micro-batches. The corpus has no epochs, so the plan converts them.
PLANNED = {"max_steps", "min_steps", "max_epochs", "min_epochs", "val_check_interval", "check_val_every_n_epoch"}
PLANNED |= {"limit_train_batches", "accumulate_grad_batches", "overfit_batches"}


@dataclass
class RunSettings:
    """Run options.

    Args:
        run_dir: The run folder; runs/CONFIG-CORPUS if not given.
        max_tokens: The budget, in training tokens.
        max_seconds: The budget, in seconds of training. The schedule follows the clock, so the run is not repeatable.
        least_steps: Lengthen a budget in passes (`trainer.max_epochs`) to this many steps, if the corpus is small.
        global_batch_size: Windows per optimiser step over all devices. The accumulation is derived from it.
        val_every: Optimiser steps between validations, or below 1 a fraction of the run. The last step always has one.
        save_every: Save every this many optimiser steps, and always after a validation.
        save_minutes: Save when this many minutes have passed since the last save.
        keep_checkpoints: How many of the newest numbered checkpoints to keep beside last.ckpt and best.ckpt.
        max_skipped_steps: Stop when the gradient is not finite for this many steps in a row.
        max_diverged_steps: Stop when the loss is over twice a uniform guess's for this many steps in a row.
        layer_stats: Every this many steps, log each block's output RMS, gradient norm and update ratio.
        sample_prompt: What the sample after each validation starts from; the start of the held-out text if not given.
        sample_tokens: Length of that sample; 0 for none.
        merge_micro_batches: On one GPU, run several tiny micro-batches of a step as one, if memory allows.
    """

    run_dir: str | None = None
    max_tokens: int | float | None = None
    max_seconds: float | None = None
    least_steps: int | None = None
    global_batch_size: int | None = None
    val_every: int | float | None = None
    save_every: int | None = None
    save_minutes: float | None = 10.0
    keep_checkpoints: int = 2
    max_skipped_steps: int = 50
    max_diverged_steps: int = 30
    layer_stats: int | None = None
    sample_prompt: str | None = None
    sample_tokens: int = 64
    merge_micro_batches: bool = True

    def __post_init__(self) -> None:
        positive = ["max_tokens", "max_seconds", "least_steps", "global_batch_size", "val_every", "save_every"]
        positive += ["save_minutes", "max_skipped_steps", "max_diverged_steps", "layer_stats"]
        require_positive(**{f"--{name}": getattr(self, name) for name in positive})
        if self.val_every and self.val_every > 1:
            require(self.val_every % 1 == 0, "--val_every takes a whole number of steps, or a fraction below 1")
        for name in ("keep_checkpoints", "sample_tokens"):
            require(getattr(self, name) >= 0, f"--{name} cannot be negative")


@dataclass
class Plan:
    batch_size: int
    accumulation: int
    world_size: int
    seq_len: int
    steps: int = ENDLESS
    min_steps: int = 0
    val_every: int | None = None
    pass_windows: int | None = None  # the windows in one pass, if an option had them counted

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.accumulation * self.world_size

    @property
    def step_tokens(self) -> int:
        return self.global_batch * self.seq_len

    def merge(self, count: int) -> None:
        """Run up to `count` micro-batches as one. Each step keeps its windows."""
        count = largest_divisor(self.accumulation, count)
        self.batch_size *= count
        self.accumulation //= count

    def apply(self, trainer: L.Trainer, corpus: Corpus) -> None:
        """Hand the plan to Lightning, in Lightning's units."""
        corpus.batch_size = self.batch_size
        trainer.accumulate_grad_batches = self.accumulation
        trainer.fit_loop.epoch_loop.max_steps = self.steps
        trainer.fit_loop.epoch_loop.min_steps = min(self.min_steps, self.steps)
        trainer.val_check_interval = (self.val_every or ENDLESS) * self.accumulation


def largest_divisor(number: int, limit: int) -> int:
    return next(size for size in range(min(number, limit), 0, -1) if number % size == 0)


def make_plan(
    settings: RunSettings, trainer: dict[str, Any], corpus: Corpus, world_size: int, step: int = 0, tokens: int = 0
) -> Plan:
    """`trainer` holds the trainer's options as given. `step` and `tokens` are what a resumed run has done."""
    require_positive(**{"--trainer.accumulate_grad_batches": trainer["accumulate_grad_batches"]})
    require(not trainer["overfit_batches"], "--trainer.overfit_batches is not supported: `check` overfits a batch")
    plan = Plan(corpus.batch_size, trainer["accumulate_grad_batches"], world_size, corpus.seq_len)
    if total := settings.global_batch_size:
        require(total % world_size == 0, f"--global_batch_size {total} cannot be shared among {world_size} devices")
        plan.batch_size = largest_divisor(total // world_size, corpus.batch_size)
        plan.accumulation = total // world_size // plan.batch_size
        if plan.batch_size != corpus.batch_size:
            log.info(f"Using micro-batches of {plan.batch_size}, to make a global batch of {total}.")

    def epoch_tokens(option: str) -> float:
        """The tokens in the number of epochs that a trainer option gives."""
        limit = trainer["limit_train_batches"]
        require_positive(**{f"--trainer.{option}": trainer[option], "--trainer.limit_train_batches": limit})
        if isinstance(limit, int):
            return trainer[option] * limit * plan.step_tokens / plan.accumulation
        plan.pass_windows = windows = corpus.train_windows
        if windows is None:
            raise UserError(f"--trainer.{option} counts passes, and this corpus is a stream: count steps or tokens")
        return trainer[option] * windows * plan.seq_len * (limit or 1.0)

    def step_at(total_tokens: float) -> int:
        return step + max(0, math.ceil((total_tokens - tokens) / plan.step_tokens))

    limits = [step_at(settings.max_tokens)] if settings.max_tokens else []
    if trainer["max_epochs"] not in (None, -1):
        limits.append(max(step_at(epoch_tokens("max_epochs")), settings.least_steps or 0))
    if trainer["max_steps"] != -1:
        require_positive(**{"--trainer.max_steps": trainer["max_steps"]})
        limits.append(trainer["max_steps"])
    require(limits or settings.max_seconds, "the run has no budget: pass --trainer.max_steps or --max_tokens")
    plan.steps = min([*limits, ENDLESS])
    plan.min_steps = max(trainer["min_steps"] or 0, step_at(epoch_tokens("min_epochs")) if trainer["min_epochs"] else 0)

    if every := settings.val_every:
        length = plan.steps if plan.steps < ENDLESS else TIMED_STEPS
        plan.val_every = math.ceil(every * length if every < 1 else every)
    interval = trainer["val_check_interval"]
    if isinstance(interval, int):
        require(
            interval > 0 and interval % plan.accumulation == 0,
            f"--trainer.val_check_interval counts micro-batches, and {interval} is not a whole number of steps of "
            f"{plan.accumulation}: --val_every counts steps",
        )
        plan.val_every = interval // plan.accumulation
    elif isinstance(interval, float):
        plan.val_every = math.ceil(epoch_tokens("val_check_interval") / plan.step_tokens)
    elif interval is not None:
        raise UserError("--trainer.val_check_interval cannot be a time here: --val_every counts steps")
    elif trainer["check_val_every_n_epoch"] not in (None, 1):
        plan.val_every = math.ceil(epoch_tokens("check_val_every_n_epoch") / plan.step_tokens)
    return plan
