"""Moved. This file goes once its importers have followed."""

from lm_lightning.tokenization.plain import ByteTokenizer  # noqa: F401
