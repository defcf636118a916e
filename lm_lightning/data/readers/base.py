"""What the readers take and give."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lm_lightning.errors import UserError, require

MAX_RECORD = 128_000_000  # characters
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD:,} characters"


@dataclass(frozen=True)
class ReadOptions:
    """How files become text.

    Args:
        encoding: The encoding of files that have no byte-order mark and are not UTF-8.
        column: The column that holds the text, or a dotted path to a nested one. By default, chosen by its name.
        score_column: The column, or dotted path, that `min_score` applies to.
        min_score: Rows that score less are left out.
        rules: The version of the reading rules. A stored run keeps the version that it started with.
    """

    encoding: str | None = None
    column: str | None = None
    score_column: str | None = None
    min_score: float | None = None
    rules: int = 1

    @property
    def identity(self) -> dict[str, object]:
        """The options as cache keys and checkpoints hold them. Version 1 of the rules keeps its released keys."""
        return {name: value for name, value in vars(self).items() if name != "rules" or value > 1}

    def __post_init__(self) -> None:
        require(self.min_score is None or self.score_column, "min_score needs score_column, the column it applies to")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(f"--data.encoding {self.encoding} is unknown: use a name such as cp1252 or gbk") from None


@dataclass(frozen=True)
class Piece:
    """A fixed part of a file that any process can read on its own.

    `start` and `stop` count row groups in Parquet, record batches in Arrow and bytes elsewhere. `size` is roughly the
    bytes of text.
    """

    path: Path
    start: int
    stop: int
    size: int


class Passage(NamedTuple):
    """A document or a part of one, and whether it opens and closes that document."""

    text: str
    first: bool
    last: bool


class Record(NamedTuple):
    """A row of a text format, with the line it starts on and its length in characters."""

    row: Mapping[str, Any]
    line: int
    size: int


class BrokenRecord(Exception):
    """A fault on a line of the text being parsed. Whoever opened the file turns it into a UserError."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(line, problem)
        self.line, self.problem = line, problem
