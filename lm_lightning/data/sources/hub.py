"""A dataset on the Hugging Face Hub, pinned to a commit and downloaded as it is needed."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from huggingface_hub import is_offline_mode

from lm_lightning.data.background import map_ahead, progress
from lm_lightning.data.cache import CacheFolder, digest
from lm_lightning.data.readers import RECORDS, Passage, format_of, open_file
from lm_lightning.data.readers.base import compression_of
from lm_lightning.data.readers.columnar import Parquet
from lm_lightning.data.readers.splits import splits_of
from lm_lightning.data.sources.collection import Collection, Part, Span
from lm_lightning.data.sources.hub_client import HubClient, Refused
from lm_lightning.data.sources.hub_listing import NOT_DATA, config_folders, list_config
from lm_lightning.data.sources.hub_reading import RemoteFile, SequentialReader
from lm_lightning.data.sources.source import Source
from lm_lightning.errors import UserError, first_few, require

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
PART_BYTES = 2**23
LARGE_PARTS = 2
"""A row group, or a file other than Parquet, is read sequentially if it holds more than this many parts of text."""
COMPRESSION_RATIO = 4
BAND_FILES = 4

DATASET_DEFAULTS: dict[str, dict[str, str]] = {}
"""Default fields of `Source`, by lower-case dataset id. The corpus that is built around a dataset adds its entry."""


class HubFiles(Collection):
    streamed = True
    cuts_large_files = True

    def __init__(
        self, source: Source, cache: CacheFolder, min_chars: int, retry_seconds: float, commit: str | None
    ) -> None:
        defaults: dict[str, Any] = dict(DATASET_DEFAULTS.get(source.path.lower(), {}))
        if source.template:
            defaults.pop("column", None)
        source = replace(source, **{key: getattr(source, key) or value for key, value in defaults.items()})
        super().__init__(source, cache, min_chars)
        self.where = repo = source.path
        require(not source.validation_path, f"{repo} is on the Hub: validation_path is only for a local source")
        self.client = client = HubClient(repo, retry_seconds)
        with progress(f"Listing the files of {repo}"):
            self.version = commit or self._commit()
            key = self._listing_key(self.version)
            splits, has_card = cache.remember("listings", key, lambda: list_config(client, self.version, source.config))
        self._sizes = {file: size for files in splits.values() for file, size in files.items()}
        self.files = self._assign_splits({name: self._readable(files) for name, files in splits.items()})
        if not (has_card or source.config or commit):  # a resumed run has a commit, and keeps its files
            self._require_one_folder()
        self._open_readers: dict[str, SequentialReader] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open_readers": {}}  # for `ddp_spawn`: open decoders cannot be pickled

    def spans(self, file: str) -> list[Span]:
        kind, size = format_of(file), self._sizes[file]
        if kind == "parquet":
            footer = self._footer(file)
            ranges, sequential = footer["ranges"], "entries" in footer
        else:
            is_compressed = compression_of(file) is not None
            expected = size * COMPRESSION_RATIO if is_compressed else size
            sequential = self._is_large(expected)
            ranges = _text_ranges(expected, is_compressed) if sequential else [(0, size, size)]
        version = digest(self.where, self.version, file)
        prose = kind not in RECORDS and self.options.delimiter is None
        return [Span(file, start, stop, size, prose, version, sequential) for start, stop, size in ranges]

    def open(self, file: str) -> Any:
        remote = RemoteFile(self.client, self.cache, self.version, file, self._sizes[file])
        if format_of(file) == "parquet":
            remote.preload_footer()
        return remote

    def read(self, span: Span, dropped: Counter[str]) -> Iterator[Passage]:
        if span.sequential:
            yield from self._sequential_reader(span.file).read(span, dropped)
            return
        remote, groups = self.open(span.file), range(span.start, span.stop)
        with open_file(f"{self.where}/{span.file}", self.options, remote) as opened:
            if isinstance(opened, Parquet):
                remote.preload(opened.byte_ranges(groups))
                yield from opened.read_span(groups, dropped)
            else:
                yield from opened.read(dropped)

    def bands(self, rng: np.random.Generator) -> Sequence[Sequence[str]]:
        files = [self.files["train"][index] for index in rng.permutation(len(self.files["train"])).tolist()]
        return [files[start : start + BAND_FILES] for start in range(0, len(files), BAND_FILES)]

    def parts(self, band: Sequence[str]) -> list[Part]:
        return [Part((span,)) for spans in map_ahead(self.spans, band, BAND_FILES) for span in spans]

    def columns(self) -> str | None:
        file = next(filter(None, self.files.values()))[0]
        if format_of(file) == "parquet":
            return self._footer(file)["columns"]
        if format_of(file) in RECORDS:
            return self.options.template or self.options.column or "found by name"
        return None

    # Finding the files

    def _listing_key(self, commit: str) -> str:
        return digest(self.where, commit, self.source.config)

    def _commit(self) -> str:
        """Resolve the revision to a commit. With HF_HUB_OFFLINE, use the commit that it last resolved to."""
        revision = self.source.revision
        is_commit = re.fullmatch("[0-9a-f]{40}", revision or "")
        if revision and is_commit and self.cache.recall("listings", self._listing_key(revision)):
            return revision
        key = digest(self.where, revision)
        known = self.cache.recall("revisions", key)
        if known and is_offline_mode():
            return known
        try:
            commit = self.client.commit(revision)
        except Refused as error:
            if error.code == "GatedRepo" or error.status == 403:
                raise
            if error.code == "RevisionNotFound":
                raise UserError(f"{self.where} has no revision {revision}: give a branch, tag or commit") from None
            raise UserError(
                f"{self.where} is neither a local path nor a dataset on the Hub: check the name. If it is private, "
                "set HF_TOKEN or run `hf auth login`"
            ) from None
        return self.cache.remember("revisions", key, lambda: commit, refresh=commit != known)

    def _require_one_folder(self) -> None:
        """If no card describes them, several folders may hold the same text in other forms or languages."""
        folders = config_folders([file for files in self.files.values() for file in files])
        choices = first_few(sorted(folders - {""}), 20)
        require(
            len(folders) < 2,
            f"{self.where} has folders that are not splits: set config to one of {choices}, or to default for all",
        )

    def _readable(self, files: dict[str, int]) -> list[str]:
        kept = []
        for file in sorted(files):
            if file.rpartition("/")[2] in NOT_DATA or file.startswith(".") or "/." in file:
                continue
            if self.source.excludes(file):
                self.passed_over.append((file, "excluded"))
            elif format_of(file):
                kept.append(file)
            else:
                self.passed_over.append((file, "unknown type"))
        return kept

    def _assign_splits(self, splits: dict[str, list[str]]) -> dict[str, list[str]]:
        """Map the dataset's own split names to train, validation and test."""
        has_files = any(splits.values())
        require(has_files or not self.source.exclude, f"--data.exclude leaves out every file of {self.where}")
        require(
            has_files,
            f"{self.where} has no Parquet, JSON, CSV or text files. If it is made by a script, try its Parquet "
            "conversion (revision refs/convert/parquet), or download its text and pass that as local text",
        )
        roles = {name: splits_of([f"{name}.parquet"], strict=False)[0] for name, files in splits.items() if files}
        files = {
            role: sorted({file for name in roles if roles[name] == role for file in splits[name]})
            for role in ("validation", "test")
        }
        name = self.source.split or "train"
        if name not in roles and (self.source.split or "train" in roles.values()):
            raise UserError(f"{self.where} has no split {name}: set split to one of {first_few(roles, 20)}")
        if roles.get(name, "train") != "train":
            return {"train": [], "validation": splits[name], "test": splits[name]}
        held_out = {*files["validation"], *files["test"]}
        return {"train": [file for file in splits.get(name, []) if file not in held_out], **files}

    # Cutting and reading a file

    def _is_large(self, text_bytes: int) -> bool:
        return self.cuts_large_files and text_bytes > LARGE_PARTS * PART_BYTES

    def _footer(self, file: str) -> dict[str, Any]:
        """Summarise a Parquet footer: the text's columns and spans.

        If the spans are sequential, `entries` holds the first row of each row group.
        """

        def summarise() -> dict[str, Any]:
            with Parquet.open(f"{self.where}/{file}", self.options, self.open(file)) as table:
                sizes = list(table.sizes(table.row_filter.rule.columns))
                if not self._is_large(max(sizes, default=0)):
                    return {"columns": table.columns(), "ranges": table.cut(PART_BYTES)}
                *entries, total = accumulate((group.num_rows for group in table.groups), initial=0)
                step = max(1, total * PART_BYTES // sum(sizes))
                ranges = [(start, stop, PART_BYTES) for start, stop in pairwise([*range(0, total, step), total])]
                return {"columns": table.columns(), "ranges": ranges, "entries": entries}

        key = digest(self.where, self.version, file, self.settings, PART_BYTES)
        return self.cache.remember("footers", key, summarise)

    def _sequential_reader(self, file: str) -> SequentialReader:
        """Return the file's reader. Readers are kept for the few files that were opened last."""
        if reader := self._open_readers.get(file):
            return reader
        entries = self._footer(file)["entries"] if format_of(file) == "parquet" else [0]

        def decode(entry: int, dropped: Counter[str]) -> Iterator[tuple[int, Passage | None]]:
            with open_file(f"{self.where}/{file}", self.options, self.open(file)) as opened:
                if isinstance(opened, Parquet):
                    groups = range(entries.index(entry), len(entries))
                    yield from ((1, row) for row in opened.read_every_row(groups, dropped))
                else:
                    yield from ((len(passage.text), passage) for passage in opened.read(dropped))

        for old in list(self._open_readers)[:-BAND_FILES]:
            self._open_readers.pop(old, None)
        return self._open_readers.setdefault(file, SequentialReader(self.spans(file), entries, decode))


def _text_ranges(expected: int, may_be_more: bool) -> list[tuple[int, int, int]]:
    """Cut a text of unknown length into ranges of characters. Ranges past its end make empty shards.

    Beyond the expected length the ranges grow, so that there are few of them, and the last one takes all the rest.
    """
    edges = list(range(0, expected, PART_BYTES))
    while may_be_more and edges[-1] < 10 * expected:
        edges.append(edges[-1] + max(PART_BYTES, (edges[-1] - expected) // 8))
    return [(start, stop, PART_BYTES) for start, stop in pairwise([*edges, sys.maxsize])]
