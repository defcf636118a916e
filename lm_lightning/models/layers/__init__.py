"""Blocks that several architectures share."""

from lm_lightning.models.layers.attention import causal_attention, causal_mask, with_past_keys
from lm_lightning.models.layers.norm import RMSNorm, rms_norm
from lm_lightning.models.layers.rotary import rotary_table, rotate

__all__ = ["RMSNorm", "causal_attention", "causal_mask", "rms_norm", "rotary_table", "rotate", "with_past_keys"]
