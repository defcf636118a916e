"""Any causal language model of the `transformers` library."""

from lm_lightning.models.pretrained.model import Pretrained, RemoteCode

__all__ = ["Pretrained", "RemoteCode"]
