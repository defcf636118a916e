"""Corpora. Text flows one way: source, documents, tokens, shards on disk, windows in a fixed order, batches."""

from lm_lightning.data.background import SourceUnavailable
from lm_lightning.data.base import Corpus
from lm_lightning.data.chat.corpus import Chat
from lm_lightning.data.chat.pairs import Pairs
from lm_lightning.data.corpora import FineWeb, LocalText, MixedStream
from lm_lightning.data.probes import Probe, Recall, SelectiveCopy, StateTracking
from lm_lightning.data.sources.source import Source
from lm_lightning.data.wikitext import WikiText
from lm_lightning.data.windows import NumberedWindows

__all__ = [
    "Chat",
    "Corpus",
    "FineWeb",
    "LocalText",
    "MixedStream",
    "NumberedWindows",
    "Pairs",
    "Probe",
    "Recall",
    "SelectiveCopy",
    "Source",
    "SourceUnavailable",
    "StateTracking",
    "WikiText",
]
