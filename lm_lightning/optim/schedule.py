"""The learning-rate schedule. It is a function of the step, so a resumed run may change its length."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lm_lightning.optim.settings import OptimSettings


def lr_factor(settings: OptimSettings, step: int, total_steps: float) -> float:
    """The fraction of the peak rate for optimiser step `step`, counted from 0."""
    warmup = round(settings.warmup * total_steps) if 0 < settings.warmup < 1 else settings.warmup
    if step < warmup:
        return (step + 1) / warmup
    if settings.schedule == "constant":
        return 1.0
    start = max(warmup, (1 - settings.decay_fraction) * total_steps) if settings.schedule == "wsd" else warmup
    progress = min(1.0, max(0.0, step - start) / max(1.0, total_steps - start))
    shape = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1 - progress
    return settings.min_lr_ratio + (1 - settings.min_lr_ratio) * shape


class Schedule(LRScheduler):
    """Sets each group's rate to its `peak_lr` times `lr_factor`. Under a time budget, `total_steps` changes."""

    def __init__(self, optimizer: Optimizer, settings: OptimSettings, total_steps: Callable[[], float]) -> None:
        self.settings = settings
        self.total_steps = total_steps
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        self.factor = lr_factor(self.settings, self.last_epoch, self.total_steps())
        return [group["peak_lr"] * self.factor for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the step, and compute the rates anew, because the budget or the peak rate may have changed."""
        self.last_epoch = state_dict["last_epoch"]
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = lr
