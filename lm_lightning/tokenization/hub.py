"""Moved. This file goes once its importers have followed."""

from lm_lightning.tokenization.loading import hub_file  # noqa: F401
