"""Which files of a Hub dataset belong to a config, and to which split: from its card, or else from their names."""

import glob
import posixpath
import re
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any

import yaml
from fsspec.utils import glob_translate
from huggingface_hub import DatasetCard

from lm_lightning.data.background import map_ahead
from lm_lightning.data.readers.base import RECORDS, format_of
from lm_lightning.data.readers.layouts import METADATA
from lm_lightning.data.readers.splits import mentioned, splits_of
from lm_lightning.data.sources.hub_client import HubClient
from lm_lightning.errors import UserError, first_few, require

NOT_DATA = {"README.md", "config.json", *METADATA}

Sizes = dict[str, int]


def list_config(client: HubClient, commit: str, config: str | None) -> tuple[dict[str, Sizes], bool]:
    """Return the size of each of the config's files by split name, and whether the card declares the config.

    Only the config's folders are listed.
    """
    from datasets.data_files import sanitize_patterns

    configs, default = _card_configs(client, commit)
    if not configs:
        return _list_without_card(client, commit, config), False
    name = config or default
    problem = f"has no config {name}" if name else "has several configs"
    require(name in configs, f"{client.repo} {problem}: set config to one of {first_few(configs, 20)}")
    folder = (configs[name].get("data_dir") or "").strip("/")
    if patterns := configs[name].get("data_files"):
        return _match_patterns(client, commit, folder, sanitize_patterns(patterns)), True
    return _split_by_name(_data_files(client, commit, folder), folder), True


def _card_configs(client: HubClient, commit: str) -> tuple[dict[Any, Any], str | None]:
    """Return the configs that the dataset's card declares, and the name of the default one."""
    from datasets.utils.metadata import MetadataConfigs

    text = client.download(commit, "README.md")
    if not text:
        return {}, None
    try:
        card = DatasetCard(text.decode(), ignore_metadata_errors=True)
        configs = MetadataConfigs.from_dataset_card_data(card.data)
        return configs, configs.get_default_config_name()
    except (ValueError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())[:150]
        raise UserError(f"The card of {client.repo} is faulty ({reason}): try another revision") from None


def _list_without_card(client: HubClient, commit: str, config: str | None) -> dict[str, Sizes]:
    """Treat each folder as a config, as in `en/train/0000.parquet`. The config `default` means all folders."""
    if config and (sizes := _data_files(client, commit, config)):
        return _split_by_name(sizes, config)
    sizes = _data_files(client, commit, "")
    choices = first_few(sorted(config_folders(list(sizes)) - {""}) or ["default"], 20)
    require(config in (None, "default"), f"{client.repo} has no config {config}: set config to one of {choices}")
    if config is None and any(file.startswith("default/") and mentioned(file) for file in sizes):
        return _split_by_name(_data_files(client, commit, "default"), "default")
    return _split_by_name(sizes, "")


def config_folders(files: list[str]) -> set[str]:
    """The folders that divide the files, unless they are splits. "" stands for training files outside of those."""
    shared = PurePosixPath(posixpath.commonpath([posixpath.dirname(file) for file in files] or [""]))
    if mentioned(str(shared)):
        return set()
    groups = set()
    for file, split in zip(files, splits_of(files, strict=False), strict=True):
        first, *rest = PurePosixPath(file).relative_to(shared).parts
        if rest and not mentioned(first):
            groups.add(str(shared / first))
        elif split == "train":
            groups.add("")
    return groups


def _data_files(client: HubClient, commit: str, folder: str) -> Sizes:
    """List the tables below a folder, or its text files if it has no tables."""
    sizes = client.sizes(commit, folder)
    has_tables = any(format_of(file) in RECORDS for file in sizes if PurePosixPath(file).name not in NOT_DATA)
    wanted = RECORDS if has_tables else ("text",)
    return {file: size for file, size in sizes.items() if format_of(file) in wanted}


def _split_by_name(sizes: Sizes, folder: str) -> dict[str, Sizes]:
    splits: dict[str, Sizes] = {}
    names = [file.removeprefix(folder).lstrip("/") for file in sizes]
    for file, split in zip(sizes, splits_of(names, strict=False), strict=True):
        splits.setdefault(split, {})[file] = sizes[file]
    return splits


def _match_patterns(client: HubClient, commit: str, folder: str, patterns: dict[str, Any]) -> dict[str, Sizes]:
    """Resolve the card's globs. `datasets` would list the repository again for every glob."""
    paths = {split: [PurePosixPath(folder, each) for each in globs] for split, globs in patterns.items()}
    roots = {PurePosixPath(*takewhile(_is_literal, path.parts[:-1])) for split in paths for path in paths[split]}
    outermost = sorted("/".join(root.parts) for root in roots if roots.isdisjoint(root.parents))
    sizes: Sizes = {}
    for found in map_ahead(lambda root: client.sizes(commit, root), outermost, 8):
        sizes |= found
    regexes = {split: re.compile("|".join(glob_translate(str(path)) for path in paths[split])) for split in paths}
    return {split: {f: size for f, size in sizes.items() if regex.match(f)} for split, regex in regexes.items()}


def _is_literal(name: str) -> bool:
    return not glob.has_magic(name)
