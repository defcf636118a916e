"""The options that the readers take, and the values that they give."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lm_lightning.errors import UserError, require

MAX_RECORD = 128_000_000  # characters
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD:,} characters"
TEMPLATE_FIELD = re.compile(r"\{([^{}]+)\}")


@dataclass(frozen=True)
class ReadOptions:
    """How files become text. `Source` describes the options. `rules` is the version of the reading rules."""

    encoding: str | None = None
    column: str | None = None
    score_column: str | None = None
    min_score: float | None = None
    rules: int = 1
    template: str | None = None
    delimiter: str | None = None

    def __post_init__(self) -> None:
        require(self.min_score is None or self.score_column, "min_score needs score_column, the column it applies to")
        if self.template is not None:
            require(self.column is None, "--data.column and --data.template both choose the text: pass only one")
            require(self.named_columns, "--data.template names no column: put names in braces, as in '{title}: {body}'")
        one_line = "\n" not in unescape(self.delimiter or "").strip()
        require(one_line, "--data.delimiter has several lines: give the one line that separates documents")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(f"--data.encoding {self.encoding} is unknown: use a name such as cp1252 or gbk") from None

    @property
    def identity(self) -> dict[str, object]:
        """The options for cache keys and checkpoints. Unset newer options are omitted, to keep version 1's keys."""
        newer = {"rules": 1, "template": None, "delimiter": None}
        return {name: value for name, value in vars(self).items() if name not in newer or value != newer[name]}

    @property
    def named_columns(self) -> list[str]:
        """The columns that `column` or `template` names. Empty if the reader is to choose."""
        if self.column:
            return [self.column]
        return [name for field in TEMPLATE_FIELD.findall(self.template or "") for name in field.split("|")]


class Passage(NamedTuple):
    """A document, or a section of a long one. `first` and `last` say whether it starts and ends the document."""

    text: str
    first: bool
    last: bool


class Record(NamedTuple):
    """A row of a JSON or CSV file, with the line that it starts on and its length in characters."""

    row: Mapping[str, Any]
    line: int
    size: int


class BrokenRecord(Exception):
    """A parser's error on one line. The caller, which knows the file's name, turns it into a UserError."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(line, problem)
        self.line, self.problem = line, problem


def unescape(text: str) -> str:
    r"""Interpret `\n`, `\t` and `\\`, which a shell passes on as two characters each."""
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t", "\\": "\\"}[match[1]], text)
