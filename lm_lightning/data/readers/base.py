"""The formats that the readers know, the options that they take, and the values that they give."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from lm_lightning.errors import UserError, require

Format = Literal["text", "markup", "source", "json", "jsonl", "csv", "tsv", "parquet", "arrow"]

_EXTENSIONS: dict[Format, str] = {
    "text": "txt text raw tokens",
    "markup": "md markdown mdx rst adoc org tex bib html htm xml srt vtt",
    "source": "py pyi pyx toml yaml yml ini cfg conf sh bash zsh fish bat ps1 c h cc cpp cxx hpp cu cuh cs go rs zig "
    "java kt scala swift m js mjs cjs jsx ts tsx vue svelte css scss rb php pl lua r jl hs ml ex exs erl clj lisp el "
    "dart f90 asm s sql proto cmake mk gradle tf nix lean v",
    "json": "json",
    "jsonl": "jsonl ndjson jsonlines",
    "csv": "csv",
    "tsv": "tsv tab",
    "parquet": "parquet pq",
    "arrow": "arrow arrows feather",
}
_FORMATS = {extension: kind for kind, extensions in _EXTENSIONS.items() for extension in extensions.split()}
_COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "xz": "xz"}
RECORDS = ("json", "jsonl", "csv", "tsv", "parquet", "arrow")

BLOCK = 1 << 20  # the characters at the top of a file that decide how it is read, and the JSON parser's window
MAX_RECORD = 128_000_000  # characters
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD:,} characters"
TEMPLATE_FIELD = re.compile(r"\{([^{}]+)\}")


def compression_of(name: str | PurePath) -> str | None:
    _, dot, suffix = str(name).rpartition(".")
    return _COMPRESSIONS.get(suffix.strip().lower()) if dot else None


def stem_and_extension(name: str | PurePath) -> tuple[str, str]:
    """`A/Wiki.Valid.TXT.gz` gives `("wiki.valid", "txt")`."""
    base = os.path.basename(name)  # noqa: PTH119 (much faster than pathlib, and called several times per file)
    parts = [part.strip() for part in base.lower().split(".")]
    if compression_of(base):
        parts.pop()
    return (".".join(parts[:-1]), parts[-1]) if len(parts) > 1 else (parts[0], "")


def format_of(name: str | PurePath) -> Format | None:
    return _FORMATS.get(stem_and_extension(name)[1])


@dataclass(frozen=True)
class ReadOptions:
    """How files become text. `Source` describes the options."""

    encoding: str | None = None
    column: str | None = None
    score_column: str | None = None
    min_score: float | None = None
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
        """Checkpoints hold a digest of this dict, so a stored run resumes only if its keys stay as they are."""
        always = dict.fromkeys(["encoding", "column", "score_column", "min_score"]) | {"rules": 2}
        return always | {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def named_columns(self) -> list[str]:
        """The columns that `column` or `template` names. Empty if the reader is to choose."""
        return [self.column] if self.column else template_columns(self.template or "")


class Passage(NamedTuple):
    """A document, or a section of a long one. `first` and `last` say whether it starts and ends the document."""

    text: str
    first: bool
    last: bool


Row = Mapping[str, Any]


class Record(NamedTuple):
    """A row of a JSON or CSV file, with the line that it starts on and its length in characters."""

    row: Row
    line: int
    size: int


class BadRecord(ValueError):
    """A record that cannot be read. The code that opened the file adds its name, and raises a `UserError`."""

    def __init__(self, problem: str, line: int = 1) -> None:
        super().__init__(problem)
        self.line = line


def template_columns(template: str) -> list[str]:
    """`{a|b}: {c}` gives a, b and c."""
    return [name for field in TEMPLATE_FIELD.findall(template) for name in field.split("|")]


def unescape(text: str) -> str:
    r"""Interpret `\n`, `\t` and `\\`, which a shell passes on as two characters each."""
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t", "\\": "\\"}[match[1]], text)
