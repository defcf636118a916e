"""Loggers that go on, without lost or doubled steps, when a run does."""

from lm_lightning.training.loggers.base import RunLogger, run_loggers

__all__ = ["RunLogger", "run_loggers"]
