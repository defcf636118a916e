"""The learning rate as a pure function of the step, so that a resumed run needs no scheduler state."""

import math

from lm_lightning.optim.settings import OptimSettings


def lr_factor(settings: OptimSettings, step: int, total_steps: float) -> float:
    """The fraction of the peak rate for optimiser step `step`, counted from 0."""
    warmup = settings.warmup if settings.warmup >= 1 or not settings.warmup else round(settings.warmup * total_steps)
    if step < warmup:
        return (step + 1) / warmup
    if settings.schedule == "constant":
        return 1.0
    start = max(warmup, (1 - settings.decay_fraction) * total_steps) if settings.schedule == "wsd" else warmup
    progress = min(1.0, max(0.0, step - start) / max(1.0, total_steps - start))
    shape = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1 - progress
    return settings.min_lr_ratio + (1 - settings.min_lr_ratio) * shape
