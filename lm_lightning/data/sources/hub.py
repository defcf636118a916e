"""A dataset on the Hugging Face Hub, pinned to a commit and read in ranges as it is needed."""

import glob
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any, BinaryIO, cast

import numpy as np
import yaml

from lm_lightning.data import readers
from lm_lightning.data.background import map_ahead
from lm_lightning.data.readers import Passage
from lm_lightning.data.readers.columnar import pack_groups
from lm_lightning.data.readers.formats import RECORDS, format_of
from lm_lightning.data.sources.collection import Collection, Part, Span
from lm_lightning.data.sources.hub_client import HubClient, Refused, RemoteFile
from lm_lightning.data.sources.source import Source
from lm_lightning.data.store.cache import Cache, digest
from lm_lightning.errors import UserError, require

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
PART_BYTES = 2**23
BAND_FILES = 4

_DEFAULTS: dict[str, dict[str, Any]] = {
    "huggingfacefw/fineweb-edu": {"config": "sample-10BT"},
    "huggingfacefw/finephrase": {"config": "all", "column": "rollout_results.0.text"},  # `text` is the original page
}
_ABOUT = {"README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


class HubFiles(Collection):
    streamed = True

    def __init__(
        self, source: Source, cache: Cache, min_chars: int, rules: int, retry_seconds: float, commit: str | None
    ) -> None:
        defaults = _DEFAULTS.get(source.path.lower(), {})
        source = replace(source, **{key: getattr(source, key) or value for key, value in defaults.items()})
        super().__init__(source, cache, min_chars, rules)
        self.where = repo = source.path
        require(not source.validation_path, f"{repo} is on the Hub: validation_path is only for a local source")
        self.client = HubClient(repo, retry_seconds)
        self.version = commit or self._commit()
        splits = cache.remember("hub", digest(repo, self.version, source.config), self._list)
        self._sizes = {file: size for files in splits.values() for file, size in files.items()}
        self.files = self._assign({name: self._readable(files) for name, files in splits.items()})

    def spans(self, file: str) -> list[Span]:
        kind, size, version = format_of(file), self._sizes[file], digest(self.where, self.version, file)
        ranges = self._survey(file)["ranges"] if kind == "parquet" else [(0, size, size)]
        return [Span(file, start, stop, size, kind not in RECORDS, version) for start, stop, size in ranges]

    def open(self, file: str) -> BinaryIO:
        remote = RemoteFile(self.client, self.version, file, self._sizes[file])
        return cast(BinaryIO, remote if format_of(file) == "parquet" else io.BufferedReader(remote, 2**22))

    def read(self, span: Span, dropped: Counter[str]) -> Iterator[Passage]:
        where = f"{self.where}/{span.file}"
        with self.open(span.file) as file:
            if format_of(span.file) == "parquet":
                yield from readers.read_parquet(file, range(span.start, span.stop), self.options, dropped, where)
            else:
                yield from readers.read_stream(file, where, self.options, dropped)

    def bands(self, rng: np.random.Generator) -> Sequence[Sequence[str]]:
        files = [self.files["train"][index] for index in rng.permutation(len(self.files["train"])).tolist()]
        return [files[start : start + BAND_FILES] for start in range(0, len(files), BAND_FILES)]

    def parts(self, band: Sequence[str]) -> list[Part]:
        return [Part((span,)) for spans in map_ahead(self.spans, band, BAND_FILES) for span in spans]

    def columns(self) -> str | None:
        file = next(filter(None, self.files.values()))[0]
        return self._survey(file)["columns"] if format_of(file) == "parquet" else self.options.column or "found by name"

    def _commit(self) -> str:
        """The commit that the revision names now; with HF_HUB_OFFLINE, the one that it named when last asked."""
        from huggingface_hub import is_offline_mode

        revision = self.source.revision
        if revision and re.fullmatch("[0-9a-f]{40}", revision):
            key = digest(self.where, revision, self.source.config)
            if self.cache.recall("hub", key):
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
            require(
                error.code != "RevisionNotFound",
                f"{self.where} has no revision {revision}: give a branch, tag or commit",
            )
            similar = ", ".join(self.client.similar())
            raise UserError(
                f"{self.where} is neither a local path nor a dataset on the Hub: check the name, "
                "or run `hf auth login` if it is private" + (f"\nSimilar names: {similar}" if similar else "")
            ) from None
        if commit != known:
            self.cache.remember("revisions", key, lambda: commit, refresh=True)
        return commit

    def _list(self) -> dict[str, dict[str, int]]:
        """The size of each file, by the dataset's own split names. Only the config's folders are listed."""
        from fsspec.utils import glob_translate

        folder, patterns = self._patterns()
        if patterns is None:
            splits: dict[str, dict[str, int]] = {}
            sizes = self._sizes_below(folder)
            has_records = any(format_of(file) in RECORDS for file in sizes if PurePosixPath(file).name not in _ABOUT)
            files = [file for file in sizes if format_of(file) in (RECORDS if has_records else ("text",))]
            names = [file.removeprefix(folder).lstrip("/") for file in files]
            for file, role in zip(files, readers.splits_of(names), strict=True):
                splits.setdefault(role, {})[file] = sizes[file]
            return splits
        paths = {split: [PurePosixPath(folder, each) for each in globs] for split, globs in patterns.items()}
        fixed = (
            takewhile(lambda name: not glob.has_magic(name), path.parts[:-1])
            for each in paths.values()
            for path in each
        )
        roots = {PurePosixPath(*names) for names in fixed}
        tops = sorted("/".join(root.parts) for root in roots if roots.isdisjoint(root.parents))
        sizes = {file: size for found in map_ahead(self._sizes_below, tops, 8) for file, size in found.items()}
        regexes = {split: re.compile("|".join(glob_translate(str(path)) for path in paths[split])) for split in paths}
        return {split: {f: size for f, size in sizes.items() if regex.match(f)} for split, regex in regexes.items()}

    def _patterns(self) -> tuple[str, dict[str, list[str]] | None]:
        """The config's folder, and the globs of its splits if the dataset's card gives them."""
        from datasets.data_files import sanitize_patterns
        from datasets.utils.metadata import MetadataConfigs
        from huggingface_hub import DatasetCard, DatasetCardData

        try:
            card = DatasetCard(self.client.download(self.version, "README.md").decode(), True).data
            configs = MetadataConfigs.from_dataset_card_data(card)
            default = configs.get_default_config_name()
        except Refused as error:
            if error.code != "EntryNotFound":
                raise
            configs = MetadataConfigs.from_dataset_card_data(DatasetCardData())
        except (ValueError, yaml.YAMLError) as error:
            reason = " ".join(str(error).split())[:150]
            raise UserError(f"The card of {self.where} is faulty ({reason}): try another revision") from None
        if not configs:
            configs, default = {"default": {}}, "default"
        name = self.source.config or default
        problem = f"has no config {name}" if name else "has several configs"
        require(name in configs, f"{self.where} {problem}: set config to one of {_some(list(configs))}")
        files = configs[name].get("data_files")
        return (configs[name].get("data_dir") or "").strip("/"), sanitize_patterns(files) if files else None

    def _sizes_below(self, folder: str) -> dict[str, int]:
        try:
            return self.client.sizes(self.version, folder)
        except Refused as error:
            if error.code != "EntryNotFound":
                raise
            return {}

    def _readable(self, files: dict[str, int]) -> list[str]:
        kept = []
        for file in sorted(files):
            if file.rpartition("/")[2] in _ABOUT or file.startswith(".") or "/." in file:
                continue
            if format_of(file):
                kept.append(file)
            else:
                self.passed_over.append((file, "unknown type"))
        return kept

    def _assign(self, splits: dict[str, list[str]]) -> dict[str, list[str]]:
        require(
            any(splits.values()),
            f"{self.where} has no Parquet, JSON, CSV or text files. If it is made by a script, get its text "
            "another way and pass that as local text",
        )
        roles = {name: readers.split_of(f"{name}.parquet") for name, files in splits.items() if files}
        files = {
            role: sorted({f for name in roles if roles[name] == role for f in splits[name]})
            for role in ("validation", "test")
        }
        name = self.source.split or "train"
        if name not in roles and (self.source.split or "train" in roles.values()):
            raise UserError(f"{self.where} has no split {name}: set split to one of {_some(list(roles))}")
        if roles.get(name, "train") != "train":
            return {"train": [], "validation": splits[name], "test": splits[name]}
        held_out = {*files["validation"], *files["test"]}
        return {"train": [file for file in splits.get(name, []) if file not in held_out], **files}

    def _survey(self, file: str) -> dict[str, Any]:
        """From a Parquet file's footer: its text columns, and ranges of row groups that make a part each."""

        def survey() -> dict[str, Any]:
            import pyarrow as pa
            import pyarrow.parquet as pq

            where = f"{self.where}/{file}"
            try:
                parquet = pq.ParquetFile(self.open(file))
            except (pa.ArrowException, OSError) as error:
                raise UserError(f"{where} cannot be read as Parquet ({error}): try another revision") from None
            rule = readers.choose_rule_from_schema(parquet.schema_arrow, self.options.column, self.where)
            sizes = [parquet.metadata.row_group(group).total_byte_size for group in range(parquet.num_row_groups)]
            return {"columns": rule.description, "ranges": pack_groups(sizes, PART_BYTES)}

        key = digest(self.where, self.version, file, self.options.column, PART_BYTES)
        return self.cache.remember("footers", key, survey)


def _some(names: list[str]) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
