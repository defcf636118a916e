"""Hybrid: a stack in which each layer has its own kind of token mixer."""

from lm_lightning.models.hybrid.model import Hybrid

__all__ = ["Hybrid"]
