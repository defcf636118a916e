"""Recognise the layouts of dataset folders: `save_to_disk` folders, copies of Hub datasets, and Penn Treebank."""

import json
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from lm_lightning.data.readers.formats import RECORDS, format_of, stem_and_extension
from lm_lightning.data.readers.splits import Split, mentioned
from lm_lightning.errors import UserError, require

_PAPERWORK = re.compile(r"readme|licen[cs]e|copying|citation|notice|changelog")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def saved_files(folder: Path) -> set[str] | None:
    """The data files of a `save_to_disk` folder. Its other files are copies that `map` and `filter` left."""
    state = folder / "state.json"
    if not (state.is_file() and (folder / "dataset_info.json").is_file()):
        return None
    try:
        names = {str(entry["filename"]) for entry in json.loads(state.read_bytes())["_data_files"]}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{state} does not list the dataset's files: save the dataset again") from None
    for name in sorted(names):
        require((folder / name).is_file(), f"{folder / name} is missing from its dataset: copy or save it again")
    return names


def card_splits(root: Path, names: list[str]) -> dict[str, Split]:
    """The splits that a Hub dataset's card gives to files. The card is above `root` if that is one config's folder."""
    root = root.absolute()
    for folder in (root, *root.parents):
        if configs := _card_configs(folder / "README.md"):
            named = {(root / name).relative_to(folder).as_posix(): name for name in names}
            splits = {named[path]: split for path, split in _splits_in(configs, list(named)).items()}
            picks_one_split = folder != root and all(splits.get(name, "train") != "train" for name in names)
            return {} if picks_one_split else splits
    return {}


def _splits_in(configs: list[dict[str, Any]], names: list[str]) -> dict[str, Split]:
    """Match the names to the configs' patterns. Where two configs disagree, the held-out split wins."""
    splits: dict[str, Split] = {}
    for config in configs:
        for entry in _as_list(config.get("data_files")):
            if isinstance(entry, dict):
                split = mentioned(str(entry.get("split"))) or "train"
                for pattern in _as_list(entry.get("path")):
                    pattern = str(pattern).removeprefix("./").replace("**/", "*")
                    matches = (name for name in names if fnmatchcase(name, pattern))
                    splits |= {name: split for name in matches if splits.get(name, "train") == "train"}
    return splits


def dataset_extras(splits: dict[Path, Split], root: Path, rules: int) -> dict[Path, str]:
    """If the files form a dataset, return those that describe or repeat it, each with the reason to leave it out."""
    extras = {}
    for path in splits:
        paperwork = format_of(path) not in RECORDS and _PAPERWORK.fullmatch(stem_and_extension(path)[0])
        if paperwork or path.name in _METADATA or _is_loading_script(path, root, rules):
            extras[path] = "about the dataset"
        elif path.name.startswith("ptb.char.") and path.with_name(path.name.replace(".char", "")) in splits:
            extras[path] = "Penn Treebank again, spelled letter by letter"
    kinds = {format_of(path) for path in splits if path not in extras}
    has_splits = set(splits.values()) != {"train"}
    return extras if kinds and kinds <= ({*RECORDS, "text", None} if has_splits else set(RECORDS)) else {}


def _is_loading_script(path: Path, root: Path, rules: int) -> bool:
    """Version 1 expects the folder's name. Version 2 looks at the content, so that the folder can be renamed."""
    if path.parent != root or path.suffix != ".py":
        return False
    return b"BasedBuilder)" in path.read_bytes() if rules >= 2 else path.stem == root.resolve().name


def _card_configs(readme: Path) -> list[dict[str, Any]]:
    text = readme.read_text("utf-8-sig", "replace") if readme.is_file() and os.access(readme, os.R_OK) else ""
    header = re.match(r"---\n(.*?)\n---", text, re.DOTALL)
    if not header or not re.search(r"^configs:", header[1], re.MULTILINE):
        return []
    try:
        return [config for config in _as_list(yaml.safe_load(header[1])["configs"]) if isinstance(config, dict)]
    except (yaml.YAMLError, TypeError, KeyError, ValueError):
        raise UserError(f"{readme} lists the dataset's splits, but its header is not valid YAML: fix it") from None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
