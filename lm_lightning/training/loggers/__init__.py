"""Loggers that go on, without lost or doubled steps, when a run does."""

from lm_lightning.training.loggers.base import RunLogger, run_loggers
from lm_lightning.training.loggers.wandb import WandbLogger

__all__ = ["RunLogger", "WandbLogger", "run_loggers"]
