"""Moved. This file goes once its importers have followed."""

from lm_lightning.tokenization.bpe import printed  # noqa: F401
