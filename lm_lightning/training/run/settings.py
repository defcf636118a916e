"""The run's own options, beside those of the model, the corpus and Lightning's trainer."""

from dataclasses import dataclass

from lm_lightning.errors import require, require_positive

BUDGETS = {"trainer.max_steps": -1, "trainer.max_epochs": None, "max_tokens": None, "max_seconds": None}  # name: unset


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
    sample_prompt: str | None = None
    sample_tokens: int = 64
    merge_micro_batches: bool = True

    def __post_init__(self) -> None:
        positive = ["max_tokens", "max_seconds", "least_steps", "global_batch_size", "val_every", "save_every"]
        positive += ["save_minutes", "max_skipped_steps", "max_diverged_steps"]
        require_positive(**{f"--{name}": getattr(self, name) for name in positive})
        if self.val_every and self.val_every > 1:
            require(self.val_every % 1 == 0, "--val_every takes a whole number of steps, or a fraction below 1")
        for name in ("keep_checkpoints", "sample_tokens"):
            require(getattr(self, name) >= 0, f"--{name} cannot be negative")
