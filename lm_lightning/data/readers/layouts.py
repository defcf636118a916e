"""Recognise the layouts of dataset folders: `save_to_disk` folders, copies of Hub datasets, and Penn Treebank."""

import json
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from lm_lightning.data.readers.base import RECORDS, format_of, stem_and_extension
from lm_lightning.data.readers.splits import Split, mentioned
from lm_lightning.errors import UserError, require

_PAPERWORK = re.compile(r"readme|licen[cs]e|copying|citation|notice|changelog")
METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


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
    """The splits that a Hub dataset's card gives to files. Where two configs disagree, the held-out split wins."""
    folder, configs = _nearest_card(root)
    splits: dict[str, Split] = {}
    for config in configs:
        for name, split in _files_of(config, folder, root, names):
            if split and splits.get(name, "train") == "train":
                splits[name] = split
    picks_one_split = folder != root.absolute() and all(splits.get(name, "train") != "train" for name in names)
    return {} if picks_one_split else splits


def config_names(root: Path) -> list[str]:
    return [_name_of(config) for config in _nearest_card(root)[1]]


def outside_config(root: Path, splits: dict[str, Split], wanted: str | None) -> dict[str, str]:
    """The files of a Hub dataset's copy that are not in the one config to read, each with the reason.

    Unless a config is `wanted`, it is the card's default, or else one that has the files of all the others.
    """
    folder, configs = _nearest_card(root)
    files = {_name_of(each): {name for name, _ in _files_of(each, folder, root, list(splits))} for each in configs}
    present = [name for name in files if files[name]]
    require(wanted is None or wanted in present, f"{root} has no files of the config {wanted}: download them")
    if not present:
        return {}
    defaults = [_name_of(each) for each in configs if each.get("default") or _name_of(each) == "default"]
    everything = set().union(*files.values())
    complete = [name for name in present if files[name] == everything]
    chosen = next((name for name in [wanted, *defaults, *complete] if name in present), None)
    if chosen is None:
        raise UserError(
            f"{root} has several configs ({', '.join(present):.300}). Give the folder of one as the path, or set "
            f"config to its name. The path '{root / '**'}' reads them all"
        )
    if all(splits[name] != "train" for name in files[chosen]):  # the card may list only the held-out files
        return {name: f"not in the config {chosen}" for name in everything - files[chosen]}
    return {name: f"not in the config {chosen}" for name in splits.keys() - files[chosen]}


def _nearest_card(root: Path) -> tuple[Path, list[dict[str, Any]]]:
    """The card's folder and its configs. The card is above `root` if that is one config's folder."""
    root = root.absolute()
    for folder in (root, *root.parents):
        configs = _card_configs(folder / "README.md")
        if configs:
            return folder, configs
    return root, []


def _name_of(config: dict[str, Any]) -> str:
    return str(config.get("config_name", "default"))


def _files_of(config: dict[str, Any], folder: Path, root: Path, names: list[str]) -> Iterator[tuple[str, Split | None]]:
    """Yield the names that a config's patterns match, each with its split if the card gives one."""
    prefix = root.absolute().relative_to(folder)
    paths = {name: (prefix / name).as_posix() for name in names}
    for entry in _as_list(config.get("data_files") or "*"):
        split, patterns = None, [entry]
        if isinstance(entry, dict):
            split, patterns = mentioned(str(entry.get("split"))) or "train", _as_list(entry.get("path"))
        for each in patterns:
            pattern = PurePosixPath(str(config.get("data_dir") or ""), str(each)).as_posix().replace("**/", "*")
            yield from ((name, split) for name in names if fnmatchcase(paths[name], pattern))


def dataset_extras(splits: dict[Path, Split], root: Path) -> dict[Path, str]:
    """If the files form a dataset, return those that describe or repeat it, each with the reason to leave it out."""
    extras = {}
    for path in splits:
        paperwork = format_of(path) not in RECORDS and _PAPERWORK.fullmatch(stem_and_extension(path)[0])
        if paperwork or path.name in METADATA or _is_loading_script(path, root):
            extras[path] = "about the dataset"
        elif path.name.startswith("ptb.char.") and path.with_name(path.name.replace(".char", "")) in splits:
            extras[path] = "Penn Treebank again, spelled letter by letter"
    kinds = {format_of(path) for path in splits if path not in extras}
    has_splits = set(splits.values()) != {"train"}
    return extras if kinds and kinds <= ({*RECORDS, "text", None} if has_splits else set(RECORDS)) else {}


def _is_loading_script(path: Path, root: Path) -> bool:
    return path.parent == root and path.suffix == ".py" and b"BasedBuilder)" in path.read_bytes()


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
