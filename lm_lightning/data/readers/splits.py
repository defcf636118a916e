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
    return splits_of([relative_name])[0]


def splits_of(relative_names: Sequence[str]) -> list[Split]:
    """As `split_of`, but each name is seen in the light of the others."""
    paths = [PurePosixPath(name.lower()) for name in relative_names]
    context = _Context(paths)
    return [context.split(path) if _WORD.search(str(path)) else "train" for path in paths]


def mentioned(name: str) -> Split | None:
    """The last split that a name mentions, so that `training_data_val` is for validation."""
    words = _WORD.findall(name.lower())
    return _WORDS[words[-1]] if words else None


def only_mentioned(name: str) -> Split | None:
    """The split of a name that says nothing else: `val`, `test_set`, `dev-003`."""
    return None if _FILLER.sub("", _WORD.sub("", name)) else mentioned(name)


class _Context:
    def __init__(self, paths: list[PurePosixPath]) -> None:
        everything = {*paths, *(folder for parent in {path.parent for path in paths} for folder in _folders(parent))}
        # `poems_val.txt` is a split when `poems_train.txt` is beside it.
        self.paired = {_pattern(path) for path in everything if mentioned(path.name) == "train"}
        code = [path for path in paths if format_of(path) == "source"]
        if all(len(path.parts) > 1 and _pattern(PurePosixPath(path.parts[0])) in self.paired for path in code):
            code = []  # a corpus of code that is all laid out by split
        self.code_folders = {folder for path in code for folder in _folders(path.parent)}
        self.is_source_tree = 2 * len(code) > len(paths)

    def split(self, path: PurePosixPath) -> Split:
        kind, (stem, _) = format_of(path), stem_and_extension(path)
        is_table = kind in RECORDS and kind != "json"  # data, whatever scripts lie beside it
        if "tests" in path.parts[:-1] or ("requirements" in str(path) and not is_table):
            return "train"
        for folder in _folders(path.parent):
            if split := self._of_name(folder, only_mentioned(folder.name)):
                if folder in self.code_folders and not is_table:
                    return "train"
                # `train/test_scores.csv` is for training, but `train/valid.csv` and `eval/x_test.csv` speak up.
                own = only_mentioned(stem) if split == "train" else mentioned(stem)
                return own if kind in RECORDS and own and own != "train" else split
        if kind == "source":
            return "train"
        if kind == "markup":
            alone = None
        elif is_table or re.search(r"\d-of-\d", stem):
            alone = mentioned(stem)
        else:  # wiki.valid.raw, but not tsconfig.test.json
            alone = next(filter(None, map(only_mentioned, [stem] if kind == "json" else path.name.split("."))), None)
        return self._of_name(path, alone) or "train"

    def _of_name(self, path: PurePosixPath, alone: Split | None) -> Split | None:
        """`alone` is what the name means with no training twin beside it, which in a source tree is nothing."""
        if _pattern(path) in self.paired:
            return mentioned(path.name)
        return None if self.is_source_tree else alone


def _folders(folder: PurePosixPath) -> list[PurePosixPath]:
    """A folder and those above it, the outermost first."""
    return [*reversed(folder.parents), folder][1:]


def _pattern(path: PurePosixPath) -> PurePosixPath:
    """What the names of one dataset's splits have in common."""
    return path.parent / re.sub(r"\d+", "0", _WORD.sub("*", path.name))
