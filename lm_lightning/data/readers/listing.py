"""From the path that a user gives to the files of each split, and those that were passed over."""

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from lm_lightning.data.readers.decoding import compression_of, is_utf8
from lm_lightning.data.readers.formats import RECORDS, format_of, stem_and_extension
from lm_lightning.data.readers.splits import splits_of
from lm_lightning.errors import UserError, require

_TOOL_FOLDERS = re.compile(r"node_modules|site-packages|__pycache__|__MACOSX|venv|.*\.(egg|dist)-info")
_TOOL_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_PAPERWORK = re.compile(r"readme|licen[cs]e|copying|citation|notice|changelog|dataset_(infos?|dict)|_success")


@dataclass
class Listing:
    """Files by split, in a fixed order and each once, and what was passed over with the reason."""

    train: list[Path] = field(default_factory=list)
    validation: list[Path] = field(default_factory=list)
    test: list[Path] = field(default_factory=list)
    passed_over: list[tuple[Path, str]] = field(default_factory=list)


def find_files(path: str) -> Listing:
    """The files of a folder or a glob, by split. A single file is for training, whatever its name."""
    require(str(path).strip(), "the data path is empty: give a file, a folder or a glob")
    root = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a name such as ~draft.txt)
    try:
        if root.is_file():
            require(root.stat().st_size, f"{path} is empty: give a file with text in it")
            return Listing(train=[root])
        listing = _search(root)
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read ({error.strerror}): check it and its permissions") from None
    if not (listing.train or listing.validation or listing.test):
        reasons = Counter(reason for _, reason in listing.passed_over).most_common(3)
        passed = f" (passed over: {'; '.join(f'{count} {reason}' for reason, count in reasons)})" if reasons else ""
        raise UserError(f"{path} has no files to read{passed}: give text, JSON Lines, CSV, Parquet or Arrow files")
    return listing


def _search(root: Path) -> Listing:
    listing, wanted = Listing(), ""
    if root.is_dir():
        found = list(_walk(root, frozenset()))
    else:
        require(not root.exists(), f"{root} is a pipe or a device, which cannot be read twice: save it to a file")
        require(glob.has_magic(str(root)), f"{root} does not exist: give a file, a folder or a glob")
        pattern, wanted = root, stem_and_extension(root)[1]
        root = Path(*takewhile(lambda part: not glob.has_magic(part), root.parts))
        found = list(_matches(root, pattern))
        require(found, f"no file matches {pattern}: check the pattern (** reaches into folders)")
    reasons = {path: reason or _file_reason(path, wanted) for path, reason in found}
    reasons |= _dataset_extras([path for path, reason in reasons.items() if not reason], root)
    files = [path for path, reason in reasons.items() if not reason]
    splits = dict(zip(files, splits_of([path.relative_to(root).as_posix() for path in files]), strict=True))
    # Of the names that one file has, a held-out one wins, and then the real one.
    kept: dict[Path, Path] = {}
    real = {path: path.resolve() for path in files}
    base = root.resolve()
    for path in sorted(files, key=lambda path: (splits[path] == "train", base / path.relative_to(root) != real[path])):
        if (first := kept.setdefault(real[path], path)) != path:
            reasons[path] = f"the same file as {first}"
    for path, reason in reasons.items():
        if reason:
            listing.passed_over.append((path, reason))
        else:
            getattr(listing, splits[path]).append(path)
    return listing


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[tuple[Path, str | None]]:
    """Everything in a folder, by name and depth first, with the reason if it is not to be read."""
    above |= {folder.resolve()}
    saved = _saved_files(folder)
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if path.name.startswith("."):
            yield path, "hidden"
        elif saved is not None and path.name not in saved:
            yield path, "not part of the saved dataset"
        elif not path.is_dir():
            yield path, None
        elif reason := _folder_reason(path, above):
            yield path, reason
        else:
            yield from _walk(path, above)


def _matches(root: Path, pattern: Path) -> Iterator[tuple[Path, str | None]]:
    """What a glob matches. Its wildcards do not reach into the folders that a walk would leave out."""
    parts = pattern.relative_to(root).parts

    def expand(path: Path, rest: tuple[str, ...], above: frozenset[Path]) -> Iterator[tuple[Path, str | None]]:
        if not path.is_dir():
            yield from [] if rest else [(path, None)]
        elif path != root and path.name not in parts and (reason := _folder_reason(path, above)):
            yield path, reason
        elif rest in ((), ("**",)):
            yield from _walk(path, above)
        else:
            deep = rest[0] == "**"
            if deep:
                yield from expand(path, rest[1:], above)
            for name in glob.glob("*/" if deep else rest[0], root_dir=path):  # noqa: PTH207 (leaves hidden names out)
                yield from expand(path / name, rest if deep else rest[1:], above | {path.resolve()})

    return iter(sorted(dict(expand(root, parts, frozenset())).items(), key=lambda item: item[0].parts))


def _saved_files(folder: Path) -> set[str] | None:
    """The data files of a `save_to_disk` folder. `map` and `filter` leave copies of the rows beside them."""
    state = folder / "state.json"
    if not (state.is_file() and (folder / "dataset_info.json").is_file()):
        return None
    try:
        names = {entry["filename"] for entry in json.loads(state.read_bytes())["_data_files"]}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{state} does not list the dataset's files: save the dataset again") from None
    for name in sorted(names):
        require((folder / name).is_file(), f"{folder / name} is missing from its dataset: copy or save it again")
    return names


def _folder_reason(folder: Path, above: frozenset[Path]) -> str | None:
    if folder.resolve() in above:
        return "a link to a folder above it"
    if _TOOL_FOLDERS.fullmatch(folder.name) or any((folder / marker).exists() for marker in _TOOL_MARKERS):
        return "an environment or cache folder"
    if (folder / "config.yaml").exists() and any((folder / name).exists() for name in ("checkpoints", "metrics.csv")):
        return "a run folder"
    return None


def _file_reason(path: Path, wanted: str) -> str | None:
    """`wanted` is an extension that the user spelt out."""
    if not path.is_file():
        return "not a regular file" if path.exists() else "a broken link"
    if not path.stat().st_size:
        return "empty"
    extension = stem_and_extension(path)[1]
    if format_of(path) or (extension and extension == wanted):
        return None
    if extension and not extension.isdecimal() and splits_of([path.name]) == ["train"] and extension != "train":
        return f"unknown type .{extension}"
    with path.open("rb") as file:
        head = file.read(4096)
    return None if compression_of(head) or (is_utf8(head) and b"\0" not in head) else "not text"


def _dataset_extras(files: list[Path], root: Path) -> dict[Path, str]:
    """In a folder that is a dataset, the files that are about it or that repeat it."""
    extras = {path: "about the dataset" for path in files if _PAPERWORK.fullmatch(stem_and_extension(path)[0])}
    present = set(files)
    for path in files:
        if path.name.startswith("ptb.char.") and path.with_name(path.name.replace(".char", "")) in present:
            extras[path] = "Penn Treebank again, spelt letter by letter"
    rest = [path for path in files if path not in extras]
    if (root / ".gitattributes").exists() or (root / "README.md").exists():  # a Hub dataset's loading script
        scripts = [path for path in rest if path.parent == root and path.name == f"{root.resolve().name}.py"]
        extras |= dict.fromkeys(scripts, "about the dataset")
        rest = [path for path in rest if path not in scripts]
    kinds = {format_of(path) for path in rest}
    splits = set(splits_of([path.relative_to(root).as_posix() for path in rest])) if extras else set()
    is_dataset = kinds <= set(RECORDS) or (kinds <= {*RECORDS, "text", None} and splits != {"train"})
    return extras if rest and is_dataset else {}
