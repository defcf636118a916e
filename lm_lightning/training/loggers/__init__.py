"""Loggers that resume with a run, and record each step once."""

from lm_lightning.training.loggers.base import RunLogger, run_loggers
from lm_lightning.training.loggers.csv import CsvLogger
from lm_lightning.training.loggers.tensorboard import TensorBoardLogger
from lm_lightning.training.loggers.wandb import WandbLogger

__all__ = ["CsvLogger", "RunLogger", "TensorBoardLogger", "WandbLogger", "run_loggers"]
