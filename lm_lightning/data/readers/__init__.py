"""Find the files under a path, and read documents or conversations from them."""

from lm_lightning.data.readers.base import Passage, ReadOptions
from lm_lightning.data.readers.builtin import builtin_text
from lm_lightning.data.readers.decoding import open_text
from lm_lightning.data.readers.files import read_rows, read_stream
from lm_lightning.data.readers.formats import RECORDS, format_of
from lm_lightning.data.readers.splits import split_of, splits_of

__all__ = [
    "RECORDS",
    "Passage",
    "ReadOptions",
    "builtin_text",
    "format_of",
    "open_text",
    "read_rows",
    "read_stream",
    "split_of",
    "splits_of",
]
