"""From a path to text: which files, in which pieces, holding which documents."""

from lm_lightning.data.readers.base import Passage, Piece, ReadOptions
from lm_lightning.data.readers.builtin import builtin_text
from lm_lightning.data.readers.columnar import read_parquet
from lm_lightning.data.readers.files import describe_columns, is_prose, read_piece, read_stream, split_file
from lm_lightning.data.readers.listing import Listing, find_files
from lm_lightning.data.readers.rows import RowRule, choose_rule, choose_rule_from_schema
from lm_lightning.data.readers.splits import split_of, splits_of

__all__ = [
    "Listing",
    "Passage",
    "Piece",
    "ReadOptions",
    "RowRule",
    "builtin_text",
    "choose_rule",
    "choose_rule_from_schema",
    "describe_columns",
    "find_files",
    "is_prose",
    "read_parquet",
    "read_piece",
    "read_stream",
    "split_file",
    "split_of",
    "splits_of",
]
