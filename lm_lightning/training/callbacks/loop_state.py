"""Questions that several callbacks ask about where Lightning's loop stands."""

from typing import cast

import lightning as L
from lightning.pytorch.callbacks import ProgressBar, Timer

from lm_lightning import batch
from lm_lightning.data import Corpus


def callbacks_of(trainer: L.Trainer) -> list[L.Callback]:
    """The trainer's own list of callbacks, in the order in which Lightning calls them."""
    return trainer.callbacks  # type: ignore[attr-defined]


def corpus_of(trainer: L.Trainer) -> Corpus | None:
    """`batch.corpus_of` with the whole type, which that module may not import."""
    return cast(Corpus | None, batch.corpus_of(trainer))


def step_has_ended(trainer: L.Trainer, batch_idx: int) -> bool:
    """In `on_train_batch_end`: whether this micro-batch was the last of an optimiser step."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch


def is_ending(trainer: L.Trainer) -> bool:
    """Whether no further step will be taken."""
    may_stop = trainer.global_step >= (trainer.min_steps or 0) and trainer.current_epoch >= (trainer.min_epochs or 0)
    return trainer.global_step == trainer.max_steps or (trainer.should_stop and may_stop)


def is_logged(trainer: L.Trainer, if_never: int = 0) -> bool:
    """Whether the step that has just ended gets a row in the logs. `if_never` is the interval if logging is off."""
    every = trainer.log_every_n_steps or if_never  # type: ignore[attr-defined]
    return bool(every and trainer.global_step % every == 0) or is_ending(trainer)


def validates_after(trainer: L.Trainer, step: int) -> bool:
    """Whether `val_check_interval` puts a validation after this step."""
    interval = trainer.val_check_interval
    if isinstance(interval, float) and trainer.max_steps > 0:  # a share of the one epoch
        interval = max(1, int(interval * trainer.max_steps * trainer.accumulate_grad_batches))
    is_due = isinstance(interval, int) and step * trainer.accumulate_grad_batches % interval == 0
    return is_due and trainer.enable_validation


def weights_may_be_swapped(trainer: L.Trainer) -> bool:
    """True during a validation that a callback such as `WeightAveraging` may be running on other weights."""

    def may_swap(callback: L.Callback) -> bool:
        if isinstance(callback, ProgressBar | Timer) or type(callback).__module__.startswith("lm_lightning."):
            return False
        hooks = ("on_validation_start", "on_validation_epoch_start")
        return any(getattr(type(callback), hook) is not getattr(L.Callback, hook) for hook in hooks)

    return trainer.validating and any(map(may_swap, callbacks_of(trainer)))
