"""Tests of the properties that every causal language model must have, for `lm-lightning check`."""

from lm_lightning.checks.suite import Result, run_checks

__all__ = ["Result", "run_checks"]
