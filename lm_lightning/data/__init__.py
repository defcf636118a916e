"""Corpora. Text flows one way: source, documents, tokens, shards on disk, windows in a fixed order, batches."""

from lm_lightning.data.base import Corpus
from lm_lightning.data.fineweb import FineWeb
from lm_lightning.data.local_text import LocalText
from lm_lightning.data.mixed import MixedStream
from lm_lightning.data.source import Source, SourceUnavailable
from lm_lightning.data.wikitext import WikiText

__all__ = ["Corpus", "FineWeb", "LocalText", "MixedStream", "Source", "SourceUnavailable", "WikiText"]
