"""From a budget and a batch size in any unit to optimiser steps."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from lm_lightning.data import Corpus
from lm_lightning.errors import UserError, require, require_positive
from lm_lightning.training.settings import RunSettings

log = logging.getLogger(__name__)

ENDLESS = 2**48

# Lightning counts these in epochs or micro-batches. The loader is endless, so the plan converts them to steps.
PLANNED = {"max_steps", "max_epochs", "min_epochs", "val_check_interval", "check_val_every_n_epoch"}
PLANNED |= {"limit_train_batches", "accumulate_grad_batches", "overfit_batches"}


@dataclass
class Plan:
    batch_size: int
    accumulation: int
    world_size: int
    seq_len: int
    steps: int = ENDLESS
    val_every: int | None = None

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.accumulation * self.world_size

    @property
    def step_tokens(self) -> int:
        return self.global_batch * self.seq_len


def largest_divisor(number: int, limit: int) -> int:
    return next(size for size in range(min(number, limit), 0, -1) if number % size == 0)


def make_plan(
    settings: RunSettings, trainer: dict[str, Any], corpus: Corpus, world_size: int, step: int, tokens: int
) -> Plan:
    """`trainer` holds the options as given; `step` and `tokens` are what a resumed run has behind it."""
    require_positive(**{"--trainer.accumulate_grad_batches": trainer["accumulate_grad_batches"]})
    require(not trainer["overfit_batches"], "--trainer.overfit_batches is not supported: `check` overfits a batch")
    plan = Plan(corpus.batch_size, trainer["accumulate_grad_batches"], world_size, corpus.seq_len)
    if total := settings.global_batch_size:
        require(total % world_size == 0, f"--global_batch_size {total} cannot be shared among {world_size} devices")
        plan.batch_size = largest_divisor(total // world_size, corpus.batch_size)
        plan.accumulation = total // world_size // plan.batch_size
        if plan.batch_size != corpus.batch_size:
            log.info(f"Using micro-batches of {plan.batch_size}, to make a global batch of {total}.")

    def pass_tokens(option: str) -> float:
        limit = trainer["limit_train_batches"]
        if isinstance(limit, int):
            return limit * plan.step_tokens / plan.accumulation
        if corpus.train_windows is None:
            raise UserError(f"--trainer.{option} counts passes, and this corpus is a stream: count steps or tokens")
        return corpus.train_windows * plan.seq_len * (1.0 if limit is None else limit)

    budgets = [settings.max_tokens] if settings.max_tokens else []
    if (epochs := trainer["max_epochs"]) not in (None, -1):
        require_positive(**{"--trainer.max_epochs": epochs})
        budgets.append(epochs * pass_tokens("max_epochs"))
    limits = [step + max(0, math.ceil((budget - tokens) / plan.step_tokens)) for budget in budgets]
    if trainer["max_steps"] != -1:
        require_positive(**{"--trainer.max_steps": trainer["max_steps"]})
        limits.append(trainer["max_steps"])
    require(limits or settings.max_seconds, "the run has no budget: pass --trainer.max_steps or --max_tokens")
    plan.steps = min(limits, default=ENDLESS)

    plan.val_every = settings.val_every
    interval, passes = trainer["val_check_interval"], trainer["check_val_every_n_epoch"]
    if isinstance(interval, int):
        require(
            interval > 0 and interval % plan.accumulation == 0,
            f"--trainer.val_check_interval counts micro-batches, and {interval} is not a whole number of steps of "
            f"{plan.accumulation}: --val_every counts steps",
        )
        plan.val_every = interval // plan.accumulation
    elif isinstance(interval, float):
        plan.val_every = math.ceil(interval * pass_tokens("val_check_interval") / plan.step_tokens)
    elif interval is not None:
        raise UserError("--trainer.val_check_interval cannot be a time here: --val_every counts steps")
    elif passes not in (None, 1):
        plan.val_every = math.ceil(passes * pass_tokens("check_val_every_n_epoch") / plan.step_tokens)
    return plan
