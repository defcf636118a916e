"""Which split a file's name puts it in.

Training on a test set flatters a model, and a chapter called `the-test.txt` that is never trained on is a quiet loss.
So the more a file looks like data, the more loosely its name may mention a split.
"""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Literal

from lm_lightning.data.readers.formats import RECORDS, format_of, stem_and_extension

Split = Literal["train", "validation", "test"]

_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_WORDS)})(?:set|data)?(?![a-z])")
_FILLER = re.compile(r"[\W\d_]|set|data|split|part|shard|of")


def split_of(relative_name: str) -> Split:
    """The split of a file, from its path within a dataset: `data/test-00000-of-00001.parquet` gives `test`."""
    return _split(PurePosixPath(relative_name.lower()), set(), set())


def splits_of(relative_names: Sequence[str]) -> list[Split]:
    """As `split_of`, but names vouch for each other: `poems_val.txt` counts when `poems_train.txt` is beside it."""
    paths = [PurePosixPath(name.lower()) for name in relative_names]
    code = [path for path in paths if format_of(path) == "source"]
    paired = {_pattern(part) for path in paths for part in (path, *path.parents) if _mentioned(part.name) == "train"}
    if any(_only_mentioned(path.parts[0]) is None or len(path.parts) == 1 for path in code):  # a source tree
        code_folders = {folder for path in code for folder in path.parents}
        return [_split(path, paired, code_folders) for path in paths]
    return [_split(path, paired, set()) for path in paths]


def _split(path: PurePosixPath, paired: set[PurePosixPath], code_folders: set[PurePosixPath]) -> Split:
    kind, (stem, _) = format_of(path), stem_and_extension(path)
    if "tests" in path.parts[:-1]:
        return "train"
    for folder in reversed(path.parents[:-1]):
        is_paired = _pattern(folder) in paired
        if split := _mentioned(folder.name) if is_paired else _only_mentioned(folder.name):
            if folder in code_folders or (kind == "source" and not is_paired):
                return "train"
            if split != "train":
                return split
            # Whatever is in the training folder is for training, unless its name says nothing but another split.
            return (kind in RECORDS and _only_mentioned(stem)) or "train"
    if kind == "source":
        return "train"
    sharded = re.search(r"\d-of-\d", stem)
    if (kind in RECORDS and kind != "json") or sharded or _pattern(path) in paired:
        return _mentioned(path.name) or "train"
    if kind == "markup":
        return "train"
    # wiki.valid.raw, but not tsconfig.test.json
    words = [stem] if kind == "json" else path.name.split(".")
    return next(filter(None, map(_only_mentioned, words)), "train")


def _mentioned(name: str) -> Split | None:
    """The last split that a name mentions, so that `training_data_val` is for validation."""
    words = _WORD.findall(name)
    return _WORDS[words[-1]] if words else None


def _only_mentioned(name: str) -> Split | None:
    """The split of a name that says nothing else: `val`, `test_set`, `dev-003`."""
    return None if _FILLER.sub("", _WORD.sub("", name)) else _mentioned(name)


def _pattern(path: PurePosixPath) -> PurePosixPath:
    """What the names of one dataset's splits have in common."""
    return path.parent / re.sub(r"\d+", "0", _WORD.sub("*", path.name))
