"""Find the files under a path, and read documents or conversations from them."""

from lm_lightning.data.readers.base import RECORDS, Passage, ReadOptions, format_of
from lm_lightning.data.readers.builtin import builtin_text
from lm_lightning.data.readers.files import open_file
from lm_lightning.data.readers.text import open_text

__all__ = ["RECORDS", "Passage", "ReadOptions", "builtin_text", "format_of", "open_file", "open_text"]
