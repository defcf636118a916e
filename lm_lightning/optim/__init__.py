"""Optimisers, parameter groups and learning-rate schedules."""

from lm_lightning.optim.settings import OptimSettings

__all__ = ["OptimSettings"]
