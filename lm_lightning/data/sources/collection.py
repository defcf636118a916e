"""An opened source: files at a fixed version, cut into parts that any process can read in any order."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import BinaryIO, ClassVar

import numpy as np

from lm_lightning.data.background import pause
from lm_lightning.data.readers import Passage
from lm_lightning.data.sources.source import Source
from lm_lightning.data.store.cache import Cache, digest

FIXED_SEED = (0,)
WHOLE_CHARS = 2**22
"""A longer document stays in several passages."""


@dataclass(frozen=True)
class Span:
    """A range of a file, in the units of a reader's `Piece`."""

    file: str
    start: int
    stop: int
    size: int  # roughly, in bytes of text
    prose: bool  # running text, as opposed to records
    version: str  # equal for equal files


@dataclass(frozen=True)
class Part:
    """What one shard is made from."""

    spans: tuple[Span, ...]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    @property
    def key(self) -> str:
        return digest([(span.version, span.start, span.stop) for span in self.spans])


class Collection(ABC):
    """The files of a source. A band is as many of them as are shuffled together; its parts are found on demand."""

    streamed: ClassVar[bool]
    where: str  # for messages
    version: str  # a commit, or a digest of the content
    files: dict[str, list[str]]  # by split: train, validation, test

    def __init__(self, source: Source, cache: Cache, min_chars: int, rules: int) -> None:
        self.source, self.cache, self.min_chars, self.rules = source, cache, min_chars, rules
        self.options = replace(source.options, rules=rules)
        self.passed_over: list[tuple[str, str]] = []

    @abstractmethod
    def spans(self, file: str) -> list[Span]: ...

    @abstractmethod
    def open(self, file: str) -> AbstractContextManager[BinaryIO]: ...

    @abstractmethod
    def read(self, span: Span, dropped: Counter[str]) -> Iterator[Passage]: ...

    @abstractmethod
    def bands(self, rng: np.random.Generator) -> Sequence[Sequence[str]]: ...

    @abstractmethod
    def parts(self, band: Sequence[str]) -> list[Part]: ...

    @abstractmethod
    def columns(self) -> str | None:
        """Where the text of a row comes from. None for prose."""

    @property
    def settings(self) -> list:
        """Whatever else than the files decides the text."""
        return [type(self).__name__, self.options.identity, self.min_chars]

    @property
    def key(self) -> str:
        """Equal for collections that give equal text. A commit alone does not say which files were chosen."""
        return digest(self.version, self.settings, self.files if self.streamed else None)

    def shuffled(self, seed: Sequence[int], band: int = 0, part: int = 0) -> Iterator[tuple[int, int, Part]]:
        """The training parts in the seed's order, from a part of a band on, each with those two numbers."""
        bands = self.bands(np.random.default_rng(seed))
        for number in range(band, len(bands)):
            parts = self.parts(bands[number])
            order = np.random.default_rng([*seed, number, 2]).permutation(len(parts))
            for index in range(part if number == band else 0, len(parts)):
                yield number, index, parts[order[index]]

    def all_parts(self) -> Iterator[Part]:
        """The training parts in an order that no seed changes, and whose start is a fair sample."""
        return (part for _, _, part in self.shuffled(FIXED_SEED))

    def passages(self, span: Span, dropped: Counter[str]) -> Iterator[Passage]:
        """A span's text, in whole documents where they are not too long, and without those that are too short."""
        for count, passage in enumerate(_joined(self.read(span, dropped))):
            if count % 256 == 0:
                pause()
            if passage.first and passage.last and len(passage.text) < self.min_chars:
                dropped[f"shorter than {self.min_chars} characters"] += 1
            else:
                yield passage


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
