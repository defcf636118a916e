"""Lightning's trainer with this project's defaults."""

import logging
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint, Timer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lm_lightning import storage
from lm_lightning.errors import UserError
from lm_lightning.training import hardware
from lm_lightning.training.ranks import end_with_parent, started_by_rank_zero


class SafeCheckpointIO(TorchCheckpointIO):
    """Lightning's own writes through the system's temporary folder, and can lose the earlier file."""

    def __init__(self) -> None:
        self.already_read: dict[str, dict[str, Any]] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        storage.write_checkpoint(checkpoint, path)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return self.already_read.pop(str(Path(path)), None) or storage.read_checkpoint(path)


class StepTimer(Timer):
    """`max_time`, which stops only at the end of an optimiser step."""

    def on_fit_start(self, *_: Any, **__: Any) -> None:
        pass  # stopping here would skip the closing validation

    def on_train_start(self, trainer: L.Trainer, model: Any) -> None:
        super().on_train_start(trainer, model)
        if trainer.global_step:
            self._check_time_remaining(trainer)

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if not pl_module.totals.step:
            super().on_train_batch_end(trainer, pl_module, *args, **kwargs)


def as_list(value: Any) -> list[Any]:
    return [] if value is None or isinstance(value, bool) else list(value) if isinstance(value, list) else [value]


def build_trainer(options: dict[str, Any], loggers: list[Any]) -> L.Trainer:
    """`options` are the user's, instantiated. Their loggers come after `loggers`."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.INFO if options["profiler"] else logging.WARNING)
    hardware.configure_allocator()
    options = dict(options)
    callbacks = as_list(options["callbacks"])
    if limit := options.pop("max_time"):
        callbacks.append(StepTimer(limit))
    if options["devices"] == "auto":
        options |= hardware.launched_layout()
    options |= {
        "callbacks": callbacks,
        "logger": loggers + as_list(options["logger"]) or False,
        "plugins": [*as_list(options["plugins"]), SafeCheckpointIO()],
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": bool(options["enable_model_summary"]),
        "enable_autolog_hparams": False,
        "use_distributed_sampler": False,
    }
    try:
        trainer = L.Trainer(**options)
    except (MisconfigurationException, ValueError, TypeError, RuntimeError, ImportError) as error:
        raise UserError(f"the trainer's options do not work here: {' '.join(str(error).split())}") from error
    if trainer.strategy.root_device.type == "cpu":
        hardware.keep_freed_memory()
    if started_by_rank_zero(trainer):
        end_with_parent()
    return trainer
