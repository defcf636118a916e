"""The architectures, and the base class for your own."""

from lm_lightning.batch import Features
from lm_lightning.models.base import LanguageModel
from lm_lightning.models.cache import Cache
from lm_lightning.models.gclm import GCLM
from lm_lightning.models.gpt import GPT
from lm_lightning.models.hybrid import Hybrid
from lm_lightning.models.pretrained import Pretrained
from lm_lightning.models.rwkv import RWKV, RWKV7
from lm_lightning.models.spikewhale import SpikeWhale

__all__ = ["GCLM", "GPT", "RWKV", "RWKV7", "Cache", "Features", "Hybrid", "LanguageModel", "Pretrained", "SpikeWhale"]
