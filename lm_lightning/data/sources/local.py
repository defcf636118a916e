"""A source in local files. It is identified by their content, so its folder can be moved, renamed or copied."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lm_lightning.data.cache import CacheFolder, digest, stamp
from lm_lightning.data.readers import Passage, files, splits_of
from lm_lightning.data.readers.formats import RECORDS, format_of
from lm_lightning.data.readers.layouts import config_names
from lm_lightning.data.readers.listing import Listing, find_files
from lm_lightning.data.sources.collection import Collection, Part, Span
from lm_lightning.data.sources.source import Source, matches
from lm_lightning.errors import UserError, require

PART_BYTES = 2**22
CHECKED_FILES = 100
"""How many files are opened before training, to check their columns and look for end-of-text tokens."""
_SPLITS = ("train", "validation", "test")


class LocalFiles(Collection):
    streamed = False

    def __init__(self, source: Source, cache: CacheFolder, min_chars: int) -> None:
        super().__init__(source, cache, min_chars)
        self.where = source.path
        self._listing = listing = _list(source, 2)
        self.passed_over = [(str(path), reason) for path, reason in listing.passed_over]
        self.files = {split: list(map(str, getattr(listing, split))) for split in _SPLITS}
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._versions = {file: self._version_of(file) for split in _SPLITS for file in self.files[split]}
        held_out = {self._versions[file] for file in self.files["validation"] + self.files["test"]}
        train, reason = self.files["train"], "held out, or a copy of such a file"
        self.passed_over += [(file, reason) for file in train if self._versions[file] in held_out]
        self.files["train"] = [file for file in train if self._versions[file] not in held_out]
        self.version = digest({split: [self._versions[file] for file in self.files[split]] for split in _SPLITS})

    def spans(self, file: str) -> list[Span]:
        prose, ranges = files.is_prose(file, self.options), files.split_file(file, self.options, PART_BYTES)
        return [Span(file, start, stop, size, prose, self._versions[file]) for start, stop, size in ranges]

    def open(self, file: str) -> BinaryIO:
        return Path(file).open("rb")

    def read(self, span: Span, dropped: Counter[str]) -> Iterator[Passage]:
        self._require_unchanged(span.file)
        yield from files.read_span(Path(span.file), span.start, span.stop, self.options, dropped)
        self._require_unchanged(span.file)

    def bands(self, rng: np.random.Generator) -> Sequence[Sequence[str]]:
        return [self.files["train"]]

    def parts(self, band: Sequence[str]) -> list[Part]:
        return self._parts

    def columns(self) -> str | None:
        tables = [file for file in next(filter(None, self.files.values())) if format_of(file) in RECORDS]
        first_of_kind = {(Path(file).parent, format_of(file)): file for file in reversed(tables)}
        checked = dict.fromkeys([*tables[:CHECKED_FILES], *first_of_kind.values()])
        return ", ".join(sorted({files.describe_columns(file, self.options) or "" for file in checked} - {""})) or None

    def notices(self) -> list[str]:
        listing, notices = self._listing, []
        texts = [file for file in self._versions if format_of(file) not in RECORDS]
        for file in texts[:CHECKED_FILES]:
            if marker := files.marker_in(file, self.options):
                remedy = "On a line of its own, it would end a document."
                notices.append(f"{file} holds {marker}, which is read as plain text. {remedy}")
                break
        names = [path.relative_to(listing.root).as_posix() for path in listing.train]
        doubtful = [name for name, split in zip(names, splits_of(names), strict=True) if split != "train"]
        if doubtful and len(self._versions) > 1:
            notices.append(
                f"Trained on, although named like a split: {', '.join(doubtful[:3])}{', ...' * (len(doubtful) > 3)}. "
                "To hold text out, pass it as --data.validation_path."
            )
        return notices + super().notices()

    @cached_property
    def _parts(self) -> list[Part]:
        """Pack the training spans into parts. Small files share a part."""
        packs: list[list[Span]] = []
        room = 0
        for span in (span for file in self.files["train"] for span in self.spans(file)):
            if span.size > room or not packs:
                packs.append([])
                room = PART_BYTES
            packs[-1].append(span)
            room -= span.size
        return [Part(tuple(pack)) for pack in packs]

    def _version_of(self, file: str) -> str:
        """A digest of the file's content, and its format."""
        try:
            self._stamps.setdefault(file, stamp(Path(file)))
            return f"{self.cache.file_digest(Path(file))}.{format_of(file)}"
        except OSError as error:
            raise UserError(f"{file} cannot be read ({error.strerror}): check it and its permissions") from None

    def _require_unchanged(self, file: str) -> None:
        """Refuse an edited file, whose tokens would be cached under the old digest. A touched file is accepted."""
        now = stamp(Path(file)) if Path(file).exists() else ()
        unchanged = now == self._stamps[file] or (now and self._version_of(file) == self._versions[file])
        require(unchanged, f"{file} changed while it was in use: restore it to resume, or start a new run")
        self._stamps[file] = now


def _list(source: Source, rules: int) -> Listing:
    path = source.path
    require(source.revision is None, f"{path} is on this machine and has no revisions: leave revision out")
    config = source.config
    if config:
        folder = Path(path).expanduser()
        folders = [child.name for child in folder.glob("[!.]*/") if child.is_dir()]
        choices = sorted({*folders, *config_names(folder)})
        require(config in choices, f"{path} has no folder or config {config}; it has: {', '.join(choices) or 'none'}")
        if config in folders:
            path, config = str(folder / config), None
    listing = _find(path, source, rules, config)
    if source.split not in (None, "train"):
        choices = [split for split in _SPLITS if getattr(listing, split)]
        require(source.split in choices, f"{path} has no split {source.split}; it has: {', '.join(choices)}")
        chosen = getattr(listing, source.split)
        listing.train, listing.validation, listing.test = [], chosen, chosen
    if source.validation_path:
        given = _find(source.validation_path, source, rules)
        chosen = given.validation or given.train + given.test
        unused = sorted({*listing.validation, *given.train, *given.test} - {*chosen, *listing.train, *listing.test})
        listing.passed_over += given.passed_over + [(file, "not the validation text asked for") for file in unused]
        listing.validation = chosen
    return listing


def _find(path: str, source: Source, rules: int, config: str | None = None) -> Listing:
    """List the files that the source does not exclude. A file that `path` names outright is never excluded."""
    listing = find_files(path, rules, config)
    if not source.exclude or Path(os.path.expanduser(path)).is_file():  # noqa: PTH111 (pathlib's version can raise)
        return listing
    # A glob may also be relative to the working directory, as shell completion writes it: `notes/urls.csv`.
    typed = [os.path.abspath(os.path.expanduser(each)) for each in source.exclude_globs if "/" in each]  # noqa: PTH100, PTH111
    for split in _SPLITS:
        kept = []
        for file in getattr(listing, split):
            is_typed = any(matches(file.absolute().as_posix(), pattern) for pattern in typed)
            if is_typed or source.excludes(file.relative_to(listing.root).as_posix()):
                listing.passed_over.append((file, "excluded"))
            else:
                kept.append(file)
        setattr(listing, split, kept)
    require(listing.train or listing.validation or listing.test, f"--data.exclude leaves out every file of {path}")
    return listing
