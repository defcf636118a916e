"""Find the files of each split under a user's path, and record why the other files are passed over."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from lm_lightning.data.readers.base import compression_of, format_of, stem_and_extension
from lm_lightning.data.readers.layouts import card_splits, dataset_extras, outside_config, saved_files
from lm_lightning.data.readers.splits import SPLITS, Split, only_mentioned, splits_of
from lm_lightning.data.readers.text import HEAD, is_utf8
from lm_lightning.errors import UserError, explained, require

_TOOL_FOLDERS = re.compile(r"node_modules|site-packages|__pycache__|__MACOSX|venv|.*\.(egg|dist)-info")
_TOOL_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")

Pattern = tuple[str, ...]
"""The components of a glob that are still to be matched. The empty pattern matches all that is below a folder."""


@dataclass
class Listing:
    """The files of each split under `root`, in a fixed order. No file is listed twice."""

    root: Path
    files: dict[str, list[Path]] = field(default_factory=lambda: {split: [] for split in SPLITS})
    passed_over: list[tuple[Path, str]] = field(default_factory=list)


def find_files(path: str, config: str | None = None) -> Listing:
    """The files of a folder or a glob, by split. A single file is for training, whatever its name.

    A folder that is a copy of a Hub dataset gives only one of its card's configs.
    """
    require(str(path).strip(), "the data path is empty: give a file, a folder or a glob")
    root = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a name such as ~draft.txt)
    with explained(f"{path} cannot be read", OSError):
        if root.is_file():
            require(root.stat().st_size, f"{path} is empty: give a file with text in it")
            return Listing(root.parent, {"train": [root], "validation": [], "test": []})
        listing = _search(root, config)
    if not any(listing.files.values()):
        reasons = Counter(reason for _, reason in listing.passed_over).most_common(3)
        passed = f" (passed over: {'; '.join(f'{count} {reason}' for reason, count in reasons)})" if reasons else ""
        raise UserError(f"{path} has no files to read{passed}: give text, JSON Lines, CSV, Parquet or Arrow files")
    return listing


def literal_root(pattern: Path) -> Path:
    """The part of a path before its first wildcard. Brackets in the name of an existing file are not wildcards."""
    paths = [pattern, *pattern.parents]
    return next(path for path in paths if not glob.has_magic(str(path)) or os.path.exists(path))  # noqa: PTH110


def _search(root: Path, config: str | None) -> Listing:
    wanted, is_folder = "", root.is_dir()
    if is_folder:
        found = list(_walk(root, {()}, frozenset()))
    else:
        require(not root.exists(), f"{root} is a pipe or a device, which cannot be read twice: save it to a file")
        require(glob.has_magic(str(root)), f"{root} does not exist: give a file, a folder or a glob")
        pattern, wanted = root, stem_and_extension(root)[1]
        root = literal_root(pattern)
        found = list(_walk(root, {pattern.relative_to(root).parts}, frozenset())) if root.is_dir() else []
        require(found, f"no file matches {pattern}: check the pattern (** reaches into folders)")
    reasons = {path: reason or _file_reason(path, wanted) for path, reason in found}
    names = {path.relative_to(root).as_posix(): path for path, reason in reasons.items() if not reason}
    by_name = dict(zip(names, splits_of(list(names), strict=True), strict=True)) | card_splits(root, list(names))
    splits = {names[name]: split for name, split in by_name.items()}
    if is_folder:
        reasons |= {names[name]: reason for name, reason in outside_config(root, by_name, config).items()}
    reasons |= dataset_extras(splits, root)
    reasons |= _repeats({path: split for path, split in splits.items() if not reasons[path]})
    listing = Listing(root)
    for path, reason in reasons.items():
        if reason:
            listing.passed_over.append((path, reason))
        else:
            listing.files[splits[path]].append(path)
    return listing


def _repeats(splits: dict[Path, Split]) -> Iterator[tuple[Path, str]]:
    """Yield the paths that link to a file already listed. A held-out path is kept first, and then a real file."""
    kept: dict[object, Path] = {}
    for path in sorted(splits, key=lambda path: (splits[path] == "train", path.is_symlink())):
        status = path.stat()
        identity = (status.st_dev, status.st_ino) if status.st_ino else path.resolve()  # some mounts have no inodes
        if (first := kept.setdefault(identity, path)) != path:
            yield path, f"the same file as {first}"


def _walk(folder: Path, patterns: set[Pattern], above: frozenset[Path]) -> Iterator[tuple[Path, str | None]]:
    """Yield the entries that match any pattern, depth first in order of name, each with the reason to skip it or None.

    A folder of tools, such as `venv`, is entered only if a pattern spells out its name.
    """
    above |= {folder.resolve()}
    is_whole = () in patterns or ("**",) in patterns
    saved = saved_files(folder) if is_whole else None
    spelled_out = {component for pattern in patterns for component in pattern}
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        rests = {rest for pattern in patterns for rest in _after(path.name, pattern)}
        is_folder = bool(rests) and path.is_dir()
        if not is_folder and () not in rests:
            if is_whole:
                yield path, "hidden"
        elif saved is not None and path.name not in saved:
            yield path, "not part of the saved dataset"
        elif not is_folder:
            yield path, None
        elif path.resolve() in above:
            yield path, "a link to a folder above it"
        elif path.name not in spelled_out and (reason := _folder_reason(path)):
            yield path, reason
        else:
            yield from _walk(path, rests, above)


def _after(name: str, pattern: Pattern) -> list[Pattern]:
    """What may remain of a pattern once it has matched one name. As in a shell, wildcards do not match hidden names."""
    is_hidden = name.startswith(".")
    if not pattern:
        return [] if is_hidden else [()]
    first, rest = pattern[0], pattern[1:]
    if first == "**":  # it matches no name, or this one and perhaps more
        return _after(name, rest) if is_hidden else [*_after(name, rest), pattern]
    return [rest] if fnmatch(name, first) and (first.startswith(".") or not is_hidden) else []


def _folder_reason(folder: Path) -> str | None:
    if _TOOL_FOLDERS.fullmatch(folder.name) or any((folder / marker).exists() for marker in _TOOL_MARKERS):
        return "an environment or cache folder"
    if (folder / "config.yaml").exists() and any((folder / name).exists() for name in ("checkpoints", "metrics.csv")):
        return "a run folder"
    return None


def _file_reason(path: Path, wanted: str) -> str | None:
    """The reason to skip a file, or None. `wanted` is the extension in the user's glob, which is always read."""
    if not path.is_file():
        return "not a regular file" if path.exists() else "a broken link"
    if not path.stat().st_size:
        return "empty"
    extension = stem_and_extension(path)[1]
    if format_of(path) or (extension and extension == wanted):
        return None
    is_numbered_or_split = extension.isdecimal() or only_mentioned(extension)  # corpus.001, corpus.valid
    if extension and not is_numbered_or_split:
        return f"unknown type .{extension}"
    with path.open("rb") as file:
        head = file.read(HEAD)
    return None if compression_of(path) or (is_utf8(head) and b"\0" not in head) else "not text"
