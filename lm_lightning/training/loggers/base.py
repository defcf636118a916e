"""What a run tells its loggers beyond Lightning's `log_metrics` and `log_hyperparams`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.loggers import Logger

from lm_lightning.training.run.folder import RunFolder

X_AXIS = "train/tokens"


class RunLogger(Logger):
    """These methods are called on rank 0 only. In `fit`, every set of metrics includes `train/tokens`."""

    @property
    def name(self) -> str | None:
        return ""  # Lightning puts a logger's files and checkpoints under save_dir/name/version

    @property
    def version(self) -> int | str | None:
        return ""

    def open(self, folder: RunFolder, step: int, tokens: int) -> None:
        """Called first. If an earlier attempt logged steps after `step`, they are about to be logged again."""

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The run's whole config, as plain nested values."""

    def log_sample(self, prompt: str, text: str, step: int, tokens: int) -> None:
        pass

    def sync(self) -> None:
        """Called before a checkpoint is written. Make sure that every row so far survives a crash."""

    def log_checkpoint(self, path: Path, step: int, *, best: bool) -> None:
        pass

    def close(self, results: dict[str, Any] | None) -> None:
        """Called last, with the contents of result.json, or None if the run did not reach its end."""


def numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Tensors and flags as plain numbers. Lightning's own counters are left out: a run is one long epoch."""
    kept = {name: value for name, value in metrics.items() if name not in ("step", "epoch")}
    return {name: int(value) if isinstance(value, int) else float(value) for name, value in kept.items()}


def run_loggers(trainer: L.Trainer) -> list[RunLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, RunLogger) and trainer.is_global_zero]
