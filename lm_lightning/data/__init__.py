"""Corpora. Text flows one way: source, documents, tokens, shards on disk, windows in a fixed order, batches."""

from lm_lightning.data.background import SourceUnavailable
from lm_lightning.data.base import Corpus
from lm_lightning.data.corpora.chat import Chat
from lm_lightning.data.corpora.fineweb import FineWeb
from lm_lightning.data.corpora.local_text import LocalText
from lm_lightning.data.corpora.mixed import MixedStream
from lm_lightning.data.corpora.wikitext import WikiText
from lm_lightning.data.probes import Probe, Recall, SelectiveCopy, StateTracking
from lm_lightning.data.sampling.windows import NumberedWindows
from lm_lightning.data.sources.source import Source

__all__ = [
    "Chat",
    "Corpus",
    "FineWeb",
    "LocalText",
    "MixedStream",
    "NumberedWindows",
    "Probe",
    "Recall",
    "SelectiveCopy",
    "Source",
    "SourceUnavailable",
    "StateTracking",
    "WikiText",
]
