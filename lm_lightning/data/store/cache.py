from lm_lightning.data.cache import STREAMED, CacheFolder, digest

__all__ = ["STREAMED", "CacheFolder", "digest"]
