"""Moved. This file goes once its importers have followed."""

from lm_lightning.tokenization.huggingface import unpack  # noqa: F401
