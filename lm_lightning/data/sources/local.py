"""A source in local files. It is identified by their content, so its folder can be moved, renamed or copied."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lm_lightning.data.cache import CacheFolder, digest, stamp
from lm_lightning.data.readers import RECORDS, Passage, format_of, open_file, open_text
from lm_lightning.data.readers.files import TextFile
from lm_lightning.data.readers.layouts import config_names
from lm_lightning.data.readers.listing import Listing, find_files
from lm_lightning.data.readers.splits import splits_of
from lm_lightning.data.sources.collection import Collection, Part, Span
from lm_lightning.data.sources.source import Source, matches
from lm_lightning.errors import explained, first_few, require

PART_BYTES = 2**22
CHECKED_FILES = 100
"""How many files are opened before training, to check their columns and look for end-of-text tokens."""


class LocalFiles(Collection):
    streamed = False

    def __init__(self, source: Source, cache: CacheFolder, min_chars: int) -> None:
        super().__init__(source, cache, min_chars)
        self.where = source.path
        self._listing = listing = _list(source)
        self.passed_over = [(str(path), reason) for path, reason in listing.passed_over]
        self.files = {split: list(map(str, paths)) for split, paths in listing.files.items()}
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._versions = {file: self._version_of(file) for files in self.files.values() for file in files}
        self.leave_out(self.versions("validation") | self.versions("test"), "held out, or a copy of such a file")

    def versions(self, split: str) -> set[str]:
        return {self._versions[file] for file in self.files[split]}

    def leave_out(self, versions: set[str], reason: str) -> None:
        train = self.files["train"]
        self.passed_over += [(file, reason) for file in train if self._versions[file] in versions]
        self.files["train"] = [file for file in train if self._versions[file] not in versions]
        self.version = digest({split: [self._versions[file] for file in files] for split, files in self.files.items()})

    def spans(self, file: str) -> list[Span]:
        with open_file(file, self.options) as opened:
            prose, ranges = opened.is_prose(), opened.cut(PART_BYTES)
        return [Span(file, start, stop, size, prose, self._versions[file]) for start, stop, size in ranges]

    def open(self, file: str) -> BinaryIO:
        return Path(file).open("rb")

    def read(self, span: Span, dropped: Counter[str]) -> Iterator[Passage]:
        self._require_unchanged(span.file)
        with open_file(span.file, self.options) as opened:
            yield from opened.read_span(range(span.start, span.stop), dropped)
        self._require_unchanged(span.file)

    def bands(self, rng: np.random.Generator) -> Sequence[Sequence[str]]:
        return [self.files["train"]]

    def parts(self, band: Sequence[str]) -> list[Part]:
        return self._parts

    def columns(self) -> str | None:
        tables = [file for file in next(filter(None, self.files.values())) if format_of(file) in RECORDS]
        first_of_kind = {(Path(file).parent, format_of(file)): file for file in reversed(tables)}
        descriptions = set()
        for file in dict.fromkeys([*tables[:CHECKED_FILES], *first_of_kind.values()]):
            with open_file(file, self.options) as opened:
                descriptions.add(opened.columns())
        return ", ".join(sorted(filter(None, descriptions))) or None

    def notices(self) -> list[str]:
        notices = []
        texts = [file for file in self._versions if format_of(file) not in RECORDS]
        for file in texts[:CHECKED_FILES]:
            with open_text(file, self.options.encoding) as text:
                marker = TextFile(text, file, self.options).stray_marker()
            if marker:
                remedy = "On a line of its own, it would end a document."
                notices.append(f"{file} holds {marker}, which is read as plain text. {remedy}")
                break
        names = [path.relative_to(self._listing.root).as_posix() for path in self._listing.files["train"]]
        doubtful = [name for name, split in zip(names, splits_of(names, strict=False), strict=True) if split != "train"]
        if doubtful and len(self._versions) > 1:
            notices.append(
                f"Trained on, although named like a split: {first_few(doubtful, 3)}. "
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
        with explained(f"{file} cannot be read", OSError):
            self._stamps.setdefault(file, stamp(Path(file)))
            return f"{self.cache.file_digest(Path(file))}.{format_of(file)}"

    def _require_unchanged(self, file: str) -> None:
        """Refuse an edited file, whose tokens would be cached under the old digest. A touched file is accepted."""
        now = stamp(Path(file)) if Path(file).exists() else ()
        unchanged = now == self._stamps[file] or (now and self._version_of(file) == self._versions[file])
        require(unchanged, f"{file} changed while it was in use: restore it to resume, or start a new run")
        self._stamps[file] = now


def _list(source: Source) -> Listing:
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
    listing = _find(path, source, config)
    files = listing.files
    if source.split not in (None, "train"):
        choices = [split for split in files if files[split]]
        require(source.split in choices, f"{path} has no split {source.split}; it has: {', '.join(choices)}")
        files.update(train=[], validation=files[source.split], test=files[source.split])
    if source.validation_path:
        given = _find(source.validation_path, source)
        others = given.files["train"] + given.files["test"]
        candidates = {*files["validation"], *others}
        files["validation"] = given.files["validation"] or others
        unused = sorted(candidates.difference(*files.values()))
        listing.passed_over += given.passed_over + [(file, "not the validation text asked for") for file in unused]
    return listing


def _find(path: str, source: Source, config: str | None = None) -> Listing:
    """List the files that the source does not exclude. A file that `path` names outright is never excluded."""
    listing = find_files(path, config)
    if not source.exclude or Path(os.path.expanduser(path)).is_file():  # noqa: PTH111 (pathlib's version can raise)
        return listing
    # A glob may also be relative to the working directory, as shell completion writes it: `notes/urls.csv`.
    typed = [os.path.abspath(os.path.expanduser(each)) for each in source.exclude_globs if "/" in each]  # noqa: PTH100, PTH111
    for split, files in listing.files.items():
        kept = []
        for file in files:
            is_typed = any(matches(file.absolute().as_posix(), pattern) for pattern in typed)
            if is_typed or source.excludes(file.relative_to(listing.root).as_posix()):
                listing.passed_over.append((file, "excluded"))
            else:
                kept.append(file)
        listing.files[split] = kept
    require(any(listing.files.values()), f"--data.exclude leaves out every file of {path}")
    return listing
