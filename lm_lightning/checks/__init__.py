"""The checks behind `lm-lightning check`: properties that every causal language model must have."""

from lm_lightning.checks.suite import Result, require_causal, run_checks

__all__ = ["Result", "require_causal", "run_checks"]
