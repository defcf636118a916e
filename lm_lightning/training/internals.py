"""Every use of Lightning's private parts, which is why its minor version is pinned."""

from typing import Any

import lightning as L


def take_over_boundaries(trainer: L.Trainer) -> None:
    """Leave validation and signals to `Conductor`.

    Lightning counts validation in micro-batches, and its signal handling stops between them, can hang under DDP,
    and makes the host wait for the GPU on every one.
    """
    loop: Any = trainer.fit_loop.epoch_loop
    loop._should_check_val_fx = lambda fetcher: False
    loop._broadcast_sigterm_tensor = lambda: None
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def set_max_steps(trainer: L.Trainer, steps: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps = steps


def restart_loop(trainer: L.Trainer, checkpoint: dict[str, Any]) -> None:
    """Restore the step and no more: the saved count of micro-batches is wrong under another accumulation."""
    checkpoint.pop("loops", None)
    loop = trainer.fit_loop.epoch_loop
    steps = loop.automatic_optimization.optim_progress.optimizer.step.total
    steps.ready = steps.completed = loop._batches_that_stepped = checkpoint["global_step"]


def validate_now(trainer: L.Trainer) -> None:
    connector = trainer._logger_connector
    first = connector._first_loop_iter
    trainer.lightning_module.zero_grad()  # frees the gradients' memory for the validation batches
    trainer.validating = True
    try:
        trainer.fit_loop.epoch_loop.val_loop.run()
    finally:
        trainer.training = True
        connector._first_loop_iter = first


def dump_checkpoint(trainer: L.Trainer) -> dict[str, Any]:
    """What `save_checkpoint` would write, so that it is gathered once for several files."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
