"""An opened source: its files at a fixed version, cut into parts that any process can read.

A *span* is a range of one file. A *part* is the spans that make one shard: several small files, or one span of a large
file. Reading a span yields *passages*: whole documents, or consecutive sections of a very long one. A *band* is a set
of files whose parts are shuffled together.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO, ClassVar

import numpy as np

from lm_lightning.data.background import check_cancelled
from lm_lightning.data.cache import CacheFolder, digest
from lm_lightning.data.readers import RECORDS, Passage, format_of
from lm_lightning.data.sources.source import Source

FIXED_SEED = (0,)
WHOLE_CHARS = 2**22
"""A document up to this length is joined into one passage."""


@dataclass(frozen=True)
class Span:
    """A range of a file. `start` and `stop` count row groups in Parquet and Arrow, and otherwise bytes.

    In a `sequential` span they count Parquet rows or characters of text. Such a span can be reached only by decoding
    the file up to it, so the spans of that file are read in order.
    """

    file: str
    start: int
    stop: int
    size: int  # approximate bytes of text
    prose: bool  # running text, as opposed to records
    version: str  # equal for files with equal content
    sequential: bool = False


@dataclass(frozen=True)
class Part:
    """The spans that one shard is made from."""

    spans: tuple[Span, ...]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    @property
    def key(self) -> str:
        return digest([(span.version, span.start, span.stop) for span in self.spans])


class Collection(ABC):
    """The files of one source, on this machine or on the Hub."""

    streamed: ClassVar[bool]
    where: str  # the source's name in messages
    version: str  # a commit, or a digest of the content
    files: dict[str, list[str]]  # by split: train, validation, test

    def __init__(self, source: Source, cache: CacheFolder, min_chars: int) -> None:
        self.source, self.cache, self.min_chars = source, cache, min_chars
        self.options = source.options
        self.passed_over: list[tuple[str, str]] = []  # files that are left out, each with the reason

    @abstractmethod
    def spans(self, file: str) -> list[Span]: ...

    @abstractmethod
    def open(self, file: str) -> AbstractContextManager[BinaryIO]: ...

    @abstractmethod
    def read(self, span: Span, dropped: Counter[str]) -> Iterator[Passage]: ...

    @abstractmethod
    def bands(self, rng: np.random.Generator) -> Sequence[Sequence[str]]:
        """Divide the training files into bands. A stream's are small: finding a file's parts takes a request."""

    @abstractmethod
    def parts(self, band: Sequence[str]) -> list[Part]: ...

    @abstractmethod
    def columns(self) -> str | None:
        """Describe the columns that the text comes from. None for running text."""

    def leave_out(self, versions: set[str], reason: str) -> None:  # noqa: B027 (a stream has no local files)
        """Do not train on the local files that have this content. Call it before any text is read."""

    def notices(self) -> list[str]:
        """Return warnings for the user about text that may not be read as they expect."""
        notices = []
        is_table = [format_of(file) in RECORDS for files in self.files.values() for file in files]
        if self.source.exclude and not any(reason == "excluded" for _, reason in self.passed_over):
            notices.append(f"--data.exclude {self.source.exclude} matches no file that would be read.")
        if self.options.delimiter is not None and all(is_table):
            notices.append("--data.delimiter has no effect: it splits text files, and this source has only tables.")
        if self.options.named_columns and not any(is_table):
            notices.append("--data.column and --data.template have no effect: this source has only text files.")
        return notices

    @property
    def settings(self) -> list:
        """Everything besides the files that determines the text."""
        return [type(self).__name__, self.options.identity, self.min_chars]

    @property
    def key(self) -> str:
        """Equal for collections with equal text. It includes a stream's files, which the commit does not determine."""
        return digest(self.version, self.settings, self.files if self.streamed else None)

    def shuffled(self, seed: Sequence[int], band: int = 0, part: int = 0) -> Iterator[tuple[int, int, Part]]:
        """Yield (band, index, part) for the training parts in the seed's order, starting at the given indices."""
        bands = self.bands(np.random.default_rng(seed))
        for number in range(band, len(bands)):
            parts = _shuffle(self.parts(bands[number]), np.random.default_rng([*seed, number, 2]))
            for index in range(part if number == band else 0, len(parts)):
                yield number, index, parts[index]

    def all_parts(self) -> Iterator[Part]:
        """Yield the training parts in a shuffled order that is the same for every seed."""
        return (part for _, _, part in self.shuffled(FIXED_SEED))

    def passages(self, span: Span, dropped: Counter[str]) -> Iterator[Passage]:
        """Yield a span's text, as whole documents where they fit, without those shorter than `min_chars`."""
        for count, passage in enumerate(_joined(self.read(span, dropped))):
            if count % 256 == 0:
                check_cancelled()
            if passage.first and passage.last and len(passage.text) < self.min_chars:
                dropped[f"shorter than {self.min_chars} characters"] += 1
            else:
                yield passage


def _shuffle(parts: list[Part], rng: np.random.Generator) -> list[Part]:
    """Permute the parts. Those of a sequential file move as one unit, and keep their order."""
    units: list[list[Part]] = []
    for part in parts:
        if part.spans[0].sequential and part.spans[0].start > 0:
            units[-1].append(part)
        else:
            units.append([part])
    return [part for index in rng.permutation(len(units)) for part in units[index]]


def _joined(passages: Iterable[Passage]) -> Iterator[Passage]:
    held: list[Passage] = []
    for passage in passages:
        if passage.last and not held:
            yield passage
            continue
        held.append(passage)
        if passage.last or sum(len(each.text) for each in held) > WHOLE_CHARS:
            yield Passage("".join(each.text for each in held), held[0].first, passage.last)
            held = []
    if held:
        yield Passage("".join(each.text for each in held), held[0].first, False)
