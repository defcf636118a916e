"""The architectures, and the base class for your own."""

from lm_lightning.models.base import Features, LanguageModel
from lm_lightning.models.cache import Cache
from lm_lightning.models.gclm import GCLM
from lm_lightning.models.pretrained import Pretrained

__all__ = ["GCLM", "Cache", "Features", "LanguageModel", "Pretrained"]
