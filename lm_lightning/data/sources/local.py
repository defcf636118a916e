"""A source on this machine's disks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lm_lightning.data import readers
from lm_lightning.data.readers import Listing, Passage, Piece
from lm_lightning.data.readers.formats import format_of
from lm_lightning.data.sources.collection import Collection, Part, Span
from lm_lightning.data.sources.source import Source
from lm_lightning.data.store.cache import Cache, digest, stamp
from lm_lightning.errors import UserError, require

PART_BYTES = 2**22


class LocalFiles(Collection):
    streamed = False

    def __init__(self, source: Source, cache: Cache, min_chars: int, rules: int) -> None:
        super().__init__(source, cache, min_chars, rules)
        self.where = source.path
        listing = _list(source)
        self.passed_over = [(str(path), reason) for path, reason in listing.passed_over]
        self.files = {split: list(map(str, getattr(listing, split))) for split in ("train", "validation", "test")}
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._versions: dict[str, str] = {}
        for path in (*listing.train, *listing.validation, *listing.test):
            try:
                self._stamps[str(path)] = stamp(path)[:3]  # not the change time, which a chmod moves
                self._versions[str(path)] = f"{cache.file_digest(path)}.{format_of(path)}"
            except OSError as error:
                raise UserError(f"{path} cannot be read ({error.strerror}): check it and its permissions") from None
        held_out = {self._versions[file] for file in self.files["validation"] + self.files["test"]}
        train = self.files["train"]
        self.passed_over += [
            (file, "held out, or a copy of such a file") for file in train if self._versions[file] in held_out
        ]
        self.files["train"] = [file for file in train if self._versions[file] not in held_out]
        self.version = digest({split: [self._versions[file] for file in files] for split, files in self.files.items()})

    def spans(self, file: str) -> list[Span]:
        prose, pieces = readers.is_prose(file, self.options), readers.split_file(file, self.options, PART_BYTES)
        return [Span(file, piece.start, piece.stop, piece.size, prose, self._versions[file]) for piece in pieces]

    def open(self, file: str) -> BinaryIO:
        return Path(file).open("rb")

    def read(self, span: Span, dropped: Counter[str]) -> Iterator[Passage]:
        self._require_unchanged(span.file)
        yield from readers.read_piece(Piece(Path(span.file), span.start, span.stop, span.size), self.options, dropped)
        self._require_unchanged(span.file)

    def bands(self, rng: np.random.Generator) -> Sequence[Sequence[str]]:
        return [self.files["train"]]

    def parts(self, band: Sequence[str]) -> list[Part]:
        return self._parts

    def columns(self) -> str | None:
        files = next(filter(None, self.files.values()))
        first_of_kind = {(Path(file).parent, format_of(file)): file for file in reversed(files)}
        found = {readers.describe_columns(file, self.options) for file in first_of_kind.values()}
        return ", ".join(sorted(filter(None, found))) or None

    @cached_property
    def _parts(self) -> list[Part]:
        """Small files share a part."""
        packs: list[list[Span]] = []
        room = 0
        for span in (span for file in self.files["train"] for span in self.spans(file)):
            if span.size > room or not packs:
                packs.append([])
                room = PART_BYTES
            packs[-1].append(span)
            room -= span.size
        return [Part(tuple(pack)) for pack in packs]

    def _require_unchanged(self, file: str) -> None:
        """Else the new text would be cached under the old text's digest."""
        unchanged = Path(file).exists() and stamp(Path(file))[:3] == self._stamps[file]
        require(unchanged, f"{file} changed while it was in use: put it back to go on, or start a new run")


def _list(source: Source) -> Listing:
    path = source.path
    require(source.revision is None, f"{path} is on this machine and has no revisions: leave revision out")
    if source.config:
        folder = Path(path).expanduser()
        choices = sorted(child.name for child in folder.glob("[!.]*/") if child.is_dir())
        require(
            source.config in choices, f"{path} has no folder {source.config}; it has: {', '.join(choices) or 'none'}"
        )
        path = str(folder / source.config)
    listing = readers.find_files(path)
    if source.split not in (None, "train"):
        choices = [split for split in ("train", "validation", "test") if getattr(listing, split)]
        require(source.split in choices, f"{path} has no split {source.split}; it has: {', '.join(choices)}")
        files = getattr(listing, source.split)
        listing.train, listing.validation, listing.test = [], files, files
    if source.validation_path:
        given = readers.find_files(source.validation_path)
        files = given.validation or given.train + given.test
        unused = sorted({*listing.validation, *given.train, *given.test} - {*files, *listing.train, *listing.test})
        listing.passed_over += given.passed_over + [(file, "not the validation text asked for") for file in unused]
        listing.validation = files
    return listing
