"""RWKV-4 and RWKV-7: recurrent models that train in parallel and decode in constant memory."""

from lm_lightning.models.rwkv.v4 import RWKV
from lm_lightning.models.rwkv.v7 import RWKV7

__all__ = ["RWKV", "RWKV7"]
