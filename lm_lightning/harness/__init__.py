"""An adapter for lm-evaluation-harness, which the `harness` extra installs."""

from lm_lightning.harness.adapter import HarnessLM

__all__ = ["HarnessLM"]
