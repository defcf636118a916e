"""Layers that several architectures share."""

from lm_lightning.models.cache import token_positions
from lm_lightning.models.layers.attention import attention_mask, causal_attention, causal_mask, with_past_keys
from lm_lightning.models.layers.feed_forward import FeedForward
from lm_lightning.models.layers.norm import RMSNorm
from lm_lightning.models.layers.rotary import rotary_at, rotary_table, rotate
from lm_lightning.ops.norm import rms_norm

__all__ = [
    "FeedForward",
    "RMSNorm",
    "attention_mask",
    "causal_attention",
    "causal_mask",
    "rms_norm",
    "rotary_at",
    "rotary_table",
    "rotate",
    "token_positions",
    "with_past_keys",
]
