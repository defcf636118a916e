"""Our models in lm-evaluation-harness, which is the `harness` extra."""

from lm_lightning.harness.adapter import HarnessLM

__all__ = ["HarnessLM"]
