"""Find the files under a path, and read documents from them."""

from lm_lightning.data.readers.base import Passage, ReadOptions
from lm_lightning.data.readers.builtin import builtin_text
from lm_lightning.data.readers.files import read_rows, read_stream
from lm_lightning.data.readers.splits import split_of, splits_of

__all__ = ["Passage", "ReadOptions", "builtin_text", "read_rows", "read_stream", "split_of", "splits_of"]
